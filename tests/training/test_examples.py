import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def output(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return output


def figure(output, label):
    return float(re.findall(rf"{label}:? ([\d.]+)", output)[-1])


def test_xor(run):
    output = run("xor")
    assert [round(figure(output, f"{a} xor {b} ="), 1) for a in (0, 1) for b in (0, 1)] == [0, 1, 1, 0]


def test_mnist_cnn(run):
    assert figure(run("mnist_cnn", "--epochs", 1), "test accuracy") > 0.88


def test_vae(run):
    # Giving each pixel its mean over the training set costs 206 nats.
    assert figure(run("vae", "--epochs", 3), "nats per image") < 190


def test_char_lstm(run, tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 400)
    output = run("char_lstm", "--text", tmp_path / "text", "--hidden", 32, "--epochs", 12, "--sample", 200)
    assert figure(output, "nats per character") < 0.3 and "quick brown" in output


def test_gru_adder(run):
    assert figure(run("gru_adder", "--epochs", 5), "exactly right") > 0.99


def test_forecast(run):
    output = run("forecast", "--epochs", 6)
    assert figure(output, "the model") < figure(output, "last season") / 2


def test_pinn(run):
    assert figure(run("pinn", "--steps", 300), "largest error") < 0.02


@pytest.mark.slow
def test_mnist_cnn_passes_99_percent(run, reference_data):
    assert figure(run("mnist_cnn", "--data", reference_data / "mnist"), "test accuracy") > 0.99


@pytest.mark.slow
def test_char_lstm_gets_under_1_7_nats(run, reference_data):
    assert figure(run("char_lstm", "--text", reference_data / "text/tinyshakespeare.txt"), "per character") < 1.7
