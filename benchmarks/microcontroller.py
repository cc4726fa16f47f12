"""Flash, RAM and instructions of exported models on Cortex-M: python -m benchmarks.microcontroller MODEL...

It takes .tflite and .onnx files, and needs Arm's GCC and qemu-arm. Each model's self-test must pass.
"""

import argparse
import collections
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import gradkiln as gk

CORES = {
    "M4": ["-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-O2"],
    "M0+": ["-mcpu=cortex-m0plus", "-Os"],
}
START = """const char *model_self_test(void);
void start(void) {
  const int failed = model_self_test() != 0;
  __asm__ volatile("mov r0, %0; movs r7, #1; svc 0" : : "r"(failed) : "r0");
}
"""


def run(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(folder, core):
    """The flash of the model with all that it needs from libraries, and the sum of its functions' stack frames."""
    compiler = ["arm-none-eabi-gcc", "-std=c99", "-mthumb", *CORES[core], "-ffunction-sections", "-fdata-sections"]
    link = ["-nostartfiles", "--specs=nano.specs", "-lm", "-Wl,--gc-sections"]
    (folder / "start.c").write_text(START)
    run(folder, *compiler, "-fstack-usage", "-c", "model.c")
    run(folder, *compiler, "-Wl,--entry=model_run", "model.o", *link, "-o", "alone")
    tested = ["-DMODEL_NO_MAIN", "start.c", "model_self_test.c", "model.o"]
    run(folder, *compiler, "-Wl,--entry=start", *tested, *link, "-o", "tested")
    text, data = map(int, run(folder, "arm-none-eabi-size", "alone").splitlines()[1].split()[:2])
    return text + data, sum(int(line.split("\t")[1]) for line in (folder / "model.su").read_text().splitlines())


def instructions(folder):
    """By function. qemu logs each block of instructions as it translates it, and again whenever it enters it."""
    command = ["qemu-arm", "-d", "in_asm,exec,nochain", "-D", "/dev/stdout", "tested"]
    sizes, counts, block = {}, collections.Counter(), None
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        entries = collections.Counter()
        for line in process.stdout:
            if line.startswith("Trace"):
                entries[line] += 1
            elif line.startswith("IN:"):
                block = None
            elif address := re.match(r"0x([0-9a-f]+):", line):
                if block is None:
                    block = int(address[1], 16)
                    sizes[block] = 0
                sizes[block] += 1
    if process.returncode:
        raise SystemExit("the self-test failed")
    for line, count in entries.items():
        counts[line.split()[-1]] += count * sizes[int(line.split("/")[1], 16)]
    return counts


def measure(path, cores, by_function):
    model = (gk.tflite if path.suffix == ".tflite" else gk.onnx).load(path).eval()
    random = np.random.default_rng(0)
    examples = [
        random.integers(-128, 128, own.shape).astype(own.dtype) if own.itemsize == 1 else own
        for own in model.example_inputs()
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        export = gk.export_c(model, *examples, path=folder, target="scalar", self_test=True)
        print(f"{path.name}: {path.stat().st_size:,} bytes; workspace {export.workspace_bytes:,} bytes")
        for core in cores:
            (flash, stack), counts = build(folder, core), instructions(folder)
            print(f"  {core}: flash {flash:,} bytes; stack under {stack:,} bytes; {counts.total():,} instructions")
            for function, count in counts.most_common(6 * by_function):
                print(f"    {function}: {count:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--core", choices=CORES, action="append")
    parser.add_argument("--by-function", action="store_true")
    arguments = parser.parse_args()
    for path in arguments.models:
        measure(path, arguments.core or CORES, arguments.by_function)
