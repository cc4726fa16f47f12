"""The manual's code runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
OPTIONAL = {"cupy", "graphviz", "jax", "matplotlib", "mpi4py", "msgpack", "onnx", "onnxruntime", "pooch", "scipy"}
OPTIONAL |= {"arviz", "tflite", "torch", "zstandard"}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def script_of(page):
    """The page's Python blocks, each on the lines that it has in the page, for the sake of tracebacks."""
    text, script = page.read_text("utf-8"), ""
    for block in FENCE.finditer(text):
        if block[2] == "python":
            script += "\n" * (text.count("\n", 0, block.start(3)) - script.count("\n")) + textwrap.dedent(block[3])
    return script


def prose_of(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=name_of)
def test_the_code_runs(page, tmp_path):
    # A process of its own, as a page may set the default type, the seed or the number of threads.
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(f'__import__("gradkiln").random.seed(0){script_of(page)}', "utf-8")  # Line 1 is the title's.
    environment = {**os.environ, "MPLBACKEND": "agg", "PYTHONUTF8": "1"}
    done = subprocess.run(
        [sys.executable, script.name], cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8", timeout=600
    )
    absent = re.findall(r"^ModuleNotFoundError: (?:No module named '|.* needs the )(\w+)", done.stderr, re.MULTILINE)
    if done.returncode and absent and absent[0] in OPTIONAL:
        pytest.skip(f"{absent[0]} is not installed")
    assert done.returncode == 0, f"line numbers are those of {name_of(page)}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken
