import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
QUICK = ["extra/errors", "extra/state"]
SLOW = [
    f"extra/{name}"
    for name in ["compare_cond", "grad_special", "names_feeds", "number_format", "precedence", "second_order"]
]
SLOW += [f"programs/{number}" for number in range(1, 12)]


def interpret(text):
    runpy.run_path(str(EXAMPLES / "graph_script.py"))["Interpreter"]().run(text.splitlines())


@pytest.mark.parametrize("name", QUICK + [pytest.param(name, marks=pytest.mark.slow) for name in SLOW])
def test_the_interpreter_gives_the_original_output(reference_data, capsys, name):
    folder = reference_data / "graph-script"
    interpret((folder / f"{name}.txt").read_text())
    expected = (folder / f"{name}.expected").read_text()
    assert capsys.readouterr().out.replace("-nan", "nan") == expected.replace("-nan", "nan")


def test_the_interpreter_takes_a_file_as_people_save_it():
    lines = [
        "\ufeff1 ",
        "x  P",
        "",
        "4",
        "p = PRINT x",
        " y =\tp * p * x ",
        "g = y AT x",
        "h = g AT x",
        "1",
        "EVAL h 1 x 2",
    ]
    done = subprocess.run(
        [sys.executable, EXAMPLES / "graph_script.py"], input="\r\n".join(lines).encode(), capture_output=True
    )
    assert done.stdout.decode().splitlines() == ["PRINT operator: x = 2.0000", "12.0000"]


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("x P", "line 1: expected a count"),
        ("1|x Q", "line 2: a declaration is"),
        ("1|x C 1,5", "line 2: '1,5' is not a number"),
        ("1|x P|1|y = x + 1", "line 4: '1' is not defined"),
        ("1|x P|1|y = x +", "line 4: . takes"),
        ("1|x P|1|y = ASSIGN x x", "line 4: 'x' is not a variable"),
        ("1|x P|0|1|EVAL x 2 x 1", "line 5: write"),
        ("1|v V 1|0|1|SETANSWER v 1", "line 5: command 1 has no result"),
        ("2|x P", "line 3: the program ends early"),
    ],
)
def test_the_interpreter_names_a_bad_line(program, message):
    with pytest.raises(SystemExit, match=message):
        interpret(program.replace("|", "\n"))


def test_mnist_in_a_session(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mnist_session.py", "--epochs", "4"])
    runpy.run_path(str(EXAMPLES / "mnist_session.py"))
    assert float(capsys.readouterr().out.split("test accuracy:")[1]) > 0.8
