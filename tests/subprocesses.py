"""Running a piece of Python in a process of its own."""

import os
import subprocess
import sys
import textwrap

_OPENING = (
    "import os, sys\nimport numpy as np\nimport gradkiln as gk\nfrom gradkiln import nn, optim\ngk.random.seed(0)\n"
)


def start(folder, code, **variables):
    script = folder / "script.py"
    text = _OPENING + textwrap.dedent(code)
    if not script.exists() or script.read_text("utf-8") != text:
        script.write_text(text, "utf-8")
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    return subprocess.Popen(
        [sys.executable, script], cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    """What it printed, if it ends well."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run(folder, code, **variables):
    return finish(start(folder, code, **variables))
