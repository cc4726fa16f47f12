"""One export, built for other machines: `make test-cross`."""

import re
import sys

import pytest
from export_support import MODELS, STRICT, normal, predictor, run, run_self_test, trainer

import gradkiln as gk
from gradkiln import nn

pytestmark = pytest.mark.cross

ZIG = [sys.executable, "-m", "ziglang", "cc"]
NODE_WASI = """
const wasi = new (require("node:wasi").WASI)({version: "preview1", args: ["self_test"], returnOnExit: true});
const code = new WebAssembly.Module(require("node:fs").readFileSync(process.argv[1]));
process.exitCode = wasi.start(new WebAssembly.Instance(code, wasi.getImportObject()));
"""
NODE = ["node", "--no-warnings", "-e", NODE_WASI]
MACHINES = {
    "wasm": (["-target", "wasm32-wasi"], NODE),
    # As -msimd128, for which Zig would build the whole C library again.
    "wasm-simd": (["-target", "wasm32-wasi", "-Xclang", "-target-feature", "-Xclang", "+simd128"], NODE),
    "arm64": (["-target", "aarch64-linux-musl"], ["qemu-aarch64"]),
}
CORTEX = {
    "m0": ["-mcpu=cortex-m0plus", "-Os"],
    "m4": ["-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-O2"],
}


def export(name, folder, **options):
    """Prediction on const weights, beside training and prediction on state."""
    functions = trainer(name)[0] | {"frozen": predictor(name)}
    return gk.export_c(functions, path=folder, self_test=True, **options)


@pytest.fixture(scope="module", params=MODELS)
def for_the_host(request, tmp_path_factory):
    pytest.importorskip("ziglang")
    return export(request.param, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("machine", MACHINES)
def test_the_same_export_gives_the_same_numbers(for_the_host, machine):
    flags, runner = MACHINES[machine]
    run_self_test(for_the_host, ZIG, [*flags, "-O2"], runner)


@pytest.mark.parametrize(("machine", "target"), [("arm64", "neon"), ("wasm-simd", "wasm")])
def test_an_export_shaped_for_the_machine(machine, target, tmp_path):
    pytest.importorskip("ziglang")
    flags, runner = MACHINES[machine]
    run_self_test(export("transformer", tmp_path, target=target), ZIG, [*flags, "-O2"], runner)


@pytest.mark.parametrize("core", CORTEX)
@pytest.mark.parametrize("name", MODELS)
def test_bare_metal_links_with_no_heap_no_doubles_and_a_small_stack(name, core, tmp_path):
    export(name, tmp_path, target="scalar")
    compiler = [
        "arm-none-eabi-gcc",
        *STRICT,
        "-Wcast-align",
        "-mthumb",
        *CORTEX[core],
        "-ffunction-sections",
        "-fdata-sections",
    ]
    run(*compiler, "-fstack-usage", "-DMODEL_NO_MAIN", "-c", "model.c", "model_self_test.c", folder=tmp_path)
    frames = [line.split("\t") for line in (tmp_path / "model.su").read_text().splitlines()]
    assert {kind for _, _, kind in frames} == {"static"} and max(int(size) for _, size, _ in frames) <= 2048

    # With no start-up files and no system calls, a need for a heap or for an operating system would not link.
    objects = ["model.o", "model_self_test.o", "--specs=nano.specs", "-lm", "-Wl,--gc-sections"]
    run(*compiler, "-nostartfiles", "-Wl,--entry=model_self_test", *objects, "-o", "firmware", folder=tmp_path)
    assert "model_train" in run("arm-none-eabi-nm", tmp_path / "firmware")
    assert not re.search(r"__aeabi_(d|\w+2d)", run("arm-none-eabi-nm", "-u", tmp_path / "model.o"))

    run_in_qemu(compiler, objects, tmp_path)


def run_in_qemu(compiler, objects, tmp_path):
    """With a start that makes Linux's exit call."""
    (tmp_path / "start.c").write_text(
        """const char *model_self_test(void);
        void start(void) {
          const int failed = model_self_test() != 0;
          __asm__ volatile("mov r0, %0; movs r7, #1; svc 0" : : "r"(failed) : "r0");
        }"""
    )
    run(*compiler, "-nostartfiles", "-Wl,--entry=start", "start.c", *objects, "-o", "linux", folder=tmp_path)
    run("qemu-arm", tmp_path / "linux")


@pytest.mark.parametrize("core", CORTEX)
def test_a_model_in_integers_uses_no_floats(core, tmp_path):
    gk.random.seed(0)
    layers = [nn.Conv2d(4, 120, 1), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(120, 4, 1)]
    x = normal(1, 4, 4, 4)
    model = gk.quantize(nn.Sequential(*layers).eval(), [x], int8_io=True)
    gk.export_c(model, (x * 30).astype("int8"), path=tmp_path, target="scalar", self_test=True)
    compiler = ["arm-none-eabi-gcc", *STRICT, "-mthumb", *CORTEX[core], "-ffunction-sections", "-DMODEL_NO_MAIN"]
    run_in_qemu(compiler, ["model.c", "model_self_test.c", "--specs=nano.specs", "-Wl,--gc-sections"], tmp_path)
    code = run("arm-none-eabi-objdump", "-d", tmp_path / "linux")
    assert not re.search(r"__aeabi_[fd]|\.f32|fpscr", code)
