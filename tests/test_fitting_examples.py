import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def newton(data):
    return subprocess.run([sys.executable, EXAMPLES / "newton.py"], input=data, capture_output=True)


def test_quadratic(capsys):
    pytest.importorskip("scipy")
    run("quadratic")
    assert capsys.readouterr().out.count("x = -3.0000") == 3


def test_linear_map():
    example = run("linear_map")
    np.testing.assert_allclose(example["result"].x["A"], example["TRUE_A"], atol=1e-6)
    np.testing.assert_allclose(example["result"].x["B"], example["TRUE_B"], atol=1e-6)


def test_fit_ode():
    integrate = pytest.importorskip("scipy.integrate")
    example = run("fit_ode")
    for name, true in example["TRUE_RATES"].items():
        error = example["result"].standard_errors[name].item()
        assert abs(example["result"].x[name].item() - true) < 4 * error < 0.02
    exact = integrate.solve_ivp(
        lambda t, u: u * [1.1 - 0.4 * u[1], 0.1 * u[0] - 0.4], (0, 15), [10, 5], rtol=1e-10, atol=1e-12
    )
    np.testing.assert_allclose(example["simulate"](example["TRUE_RATES"])[-1], exact.y[:, -1], rtol=1e-5)


def test_pca():
    example = run("pca")
    data = example["make_data"]()
    _, singular, directions = np.linalg.svd(data - data.mean(0), full_matrices=False)
    np.testing.assert_allclose(example["variances"], singular**2 / 499)
    np.testing.assert_allclose(abs(directions @ example["directions"].numpy()), np.eye(3), atol=1e-10)


@pytest.mark.parametrize("name", ["in", "more"])
def test_newton_reproduces_the_reference(name, reference_data):
    folder = reference_data / "graph-script" / "newton"
    assert newton((folder / f"{name}.txt").read_bytes()).stdout == (folder / f"{name}.expected").read_bytes()


def test_newton_at_zero_and_on_flat_ground():
    # x² - 1 from 3; 3x, whose root is 0; x² at its double root; x² + 1, which is flat at 0.
    problems = "\ufeff4\r\n2 1 0 -1\t3\r\n\r\n1 3 0 5\r\n2 1 0 0 0\r\n2 1 0 1 0"
    lines = newton(problems.encode()).stdout.decode().splitlines()
    assert lines[:3] == ["1.6667 1.1333 1.0078 1.0000 1.0000 ", "0.0000 " * 5, "0.0000 " * 5]
    assert lines[3].startswith("-inf nan")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"1\n2 1 0", "ends before a coefficient of problem 1"),
        (b"1\n1 2,5 1 0", "line 2: got '2,5'"),
        (b"1\n1 2 1 0\n1 2 1 0", "line 3: '1' follows the last problem"),
    ],
)
def test_newton_names_what_is_wrong(data, message):
    finished = newton(data)
    assert (finished.returncode, finished.stdout) == (1, b"")
    assert message in finished.stderr.decode()
