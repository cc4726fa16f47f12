# Each target installs what it needs into .venv. It takes Python 3.11 or later, make and a C compiler.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# Many tests start Python, which without bytecode compiles the package each time.
unexport PYTHONDONTWRITEBYTECODE

# The test processes fill the cores, so the reference libraries get one thread each.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto
BENCH_FLAGS ?= --torch-compile --chart docs/benchmark.svg

.PHONY: demo test test-slow test-random test-pytorch test-newest-pytorch test-cross lint docs bench bench-int8 test-gpu bench-gpu
# Two pips must not write to the environment at once, and a benchmark needs the machine to itself.
.NOTPARALLEL:

demo: $(VENV)/installed
	$(BIN)/gradkiln demo

test: $(VENV)/installed-test
	$(PYTEST)

test-slow: $(VENV)/installed-test
	$(PYTEST) -m slow

# Random Python state and views, then 20,000 random programs:
# with gcc and ziglang, for this processor and for any x86-64, and under the sanitizers.
RANDOM := $(PYTEST) tests/test_random_programs.py
ZIG = CC="$(abspath $(BIN))/python -m ziglang cc"
test-random: $(VENV)/installed-test
	GRADKILN_RANDOM_PYTHON=0:2000 $(PYTEST) tests/staging/test_random_python.py
	GRADKILN_RANDOM_SIZED_EXPORTS=0:300 $(PYTEST) tests/export/test_exported_sizes.py
	GRADKILN_RANDOM_SIZES=0:3000 $(PYTEST) tests/test_random_programs.py tests/staging/test_run_time_sizes.py -k run_time
	GRADKILN_RANDOM_VIEWS=0:5000 $(PYTEST) tests/tensors/test_random_views.py
	GRADKILN_RANDOM_PROGRAMS=0:10000 CC=gcc $(RANDOM)
	GRADKILN_RANDOM_PROGRAMS=10000:14000 CC=gcc GRADKILN_CFLAGS=-march=x86-64 $(RANDOM)
	GRADKILN_RANDOM_PROGRAMS=14000:16500 $(ZIG) $(RANDOM)
	GRADKILN_RANDOM_PROGRAMS=16500:18500 $(ZIG) GRADKILN_CFLAGS=-march=x86_64 $(RANDOM)
	GRADKILN_RANDOM_PROGRAMS=18500:20000 CC=gcc GRADKILN_CFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all" \
		LD_PRELOAD=$$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 $(RANDOM)

# PyTorch's own tables of operators, modules and optimisers. It prints how many agree, and why the others are refused.
test-pytorch: $(VENV)/installed-test
	$(PYTEST) -m tables -rP tests/pytorch/test_tables.py

# `make test` has the oldest PyTorch that the extra allows. This has the newest, in an environment of its own.
NEWEST := .venv-newest-pytorch
test-newest-pytorch:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --disable-pip-version-check --upgrade --upgrade-strategy eager --editable '.[torch]' \
		expecttest hypothesis pytest pytest-xdist scipy transformers
	$(NEWEST)/bin/python -c 'import torch; print("PyTorch", torch.__version__)'
	$(subst $(BIN),$(NEWEST)/bin,$(PYTEST)) tests/pytorch

# Exported C as WebAssembly, on Arm and for Cortex-M. The cross-compiler for the first two is the ziglang package.
test-cross: $(VENV)/installed-test
	@for tool in node qemu-aarch64 qemu-arm arm-none-eabi-gcc; do command -v $$tool > /dev/null || { \
		echo "$$tool is missing. This needs Node 20 or later, qemu and Arm's GCC; on Debian or Ubuntu:"; \
		echo "  sudo apt-get install nodejs qemu-user gcc-arm-none-eabi libnewlib-arm-none-eabi"; exit 1; }; done
	$(PYTEST) -m cross

# The tests that otherwise run on the emulator, on a real NVIDIA GPU.
test-gpu: $(VENV)/installed-test $(VENV)/installed-cuda13
	GRADKILN_TEST_GPU=1 $(BIN)/python -m pytest tests/gpu -m "slow or not slow"

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

# The manual, as a web site in site/.
docs: $(VENV)/installed-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(BENCH_FLAGS)
	$(BIN)/python -m benchmarks.equations
	$(BIN)/python -m benchmarks.sampling

# Flash, RAM, instructions, accuracy and time of int8 models, each against its bound. It needs the tools of test-cross.
bench-int8: $(VENV)/installed-test
	$(BIN)/python -m benchmarks.int8 $(INT8_FLAGS)

bench-gpu: $(VENV)/installed-bench $(VENV)/installed-cuda13
	$(BIN)/pip install --quiet --disable-pip-version-check 'jax[cuda13]==0.10.2'
	$(BIN)/python -m benchmarks.gpu

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
