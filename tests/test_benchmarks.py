"""The benchmark's contestants compute the same things, and its reports say what was measured."""

import importlib

import numpy as np
import pytest

from benchmarks import measure, report, suites, workloads

SMALL = {
    "long_context": {"layers": 1, "steps": 19},
    "recommender": {"rows": 50},
    "mobilenet": {"side": 21, "width": 3, "batch": 5},
    "resnet": {"side": 11, "width": 3, "batch": 5},
    "unet": {"side": 13, "width": 3, "batch": 2},
    "gpt": {"layers": 1, "steps": 9, "batch": 2},
    "deep": {"layers": 2},
    "resnet18": {"side": 37, "width": 5},
    "minilm": {"layers": 1, "vocabulary": 99, "steps": 9, "head_width": 3},
    "newton": {"starts": 9},
    "eigh": {"matrices": 9},
    "kalman": {"steps": 60},
    "solve": {"rows": 9},
    "burgers": {"points": 64},
    "cache": {"rows": 7},
}
MACHINE = {"processor": "a processor", "cores": 2, "peak_flops": 1e11, "versions": {}}


def results(name, library, mode, calls=3):
    step = importlib.import_module(f"benchmarks.with_{library}").build(*workloads.problem(name, **SMALL[name]), mode)
    return np.array([step.run(1).copy() for _ in range(calls)])


def assert_agree(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert np.abs(found - expected).max() <= measure.TOLERANCES[expected.dtype.name] * np.abs(expected).max()


@pytest.mark.parametrize("name", workloads.NETWORKS)
def test_a_network_is_the_same_in_pytorch(name):
    pytest.importorskip("torch")
    expected = results(name, "torch", "eager")
    assert_agree(results(name, "gradkiln", "eager"), expected)
    if name not in workloads.PREDICTIONS:
        # Or a step that changes no weight would pass the benchmark's check.
        assert expected[-1] < expected[0] * (1 - 10 * measure.TOLERANCES["float32"])


def test_pytorchs_step_runs_under_jit():
    pytest.importorskip("torch")
    from benchmarks import with_torch

    problem = workloads.problem("mlp")
    step = with_torch.build(*problem, "gradkiln")
    step.run(sum(measure.CHECKED_CALLS[:2]))
    assert step.function.compile_count == 1
    assert_agree(step.run(measure.CHECKED_CALLS[2]), with_torch.build(*problem).run(measure.CHECKED_STEPS))
    assert step.function.compile_count == 1


def test_newton_solves_keplers_equation():
    anomalies, eccentricities = workloads.problem("newton", **SMALL["newton"]).data
    (angles,) = results("newton", "gradkiln", "compiled", calls=1)
    assert_agree(angles - eccentricities * np.sin(angles), anomalies)


def test_burgers_agrees_with_the_cole_hopf_solution():
    from benchmarks.programs.arrays import TIME_STEP, TIME_STEPS, VISCOSITY

    x, shift = np.linspace(0, 2 * np.pi, 64, endpoint=False)[:, None], np.linspace(-2, 2, 4001)
    weights = np.exp((np.cos(x - shift) - shift**2 / (2 * TIME_STEP * TIME_STEPS)) / (2 * VISCOSITY))
    expected = (np.sin(x - shift) * weights).sum(1) / weights.sum(1)
    assert_agree(results("burgers", "gradkiln", "compiled", calls=1)[0], expected)


def test_the_square_root_filter_is_a_kalman_filter():
    motion, sensing, motion_noise, sensor_noise, readings = workloads.problem("kalman", **SMALL["kalman"]).data
    mean, covariance, means = np.zeros(len(motion)), np.eye(len(motion)), []
    for reading in readings:
        mean, covariance = motion @ mean, motion @ covariance @ motion.T + motion_noise.T @ motion_noise
        gain = covariance @ sensing.T @ np.linalg.inv(sensing @ covariance @ sensing.T + sensor_noise.T @ sensor_noise)
        mean, covariance = mean + gain @ (reading - sensing @ mean), covariance - gain @ sensing @ covariance
        means.append(mean)
    assert_agree(results("kalman", "gradkiln", "compiled", calls=1)[0], np.array(means))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*workloads.NETWORKS, *workloads.ARRAYS])
def test_all_contestants_agree_in_their_own_processes(name):
    libraries = ["jax"] if name in workloads.ARRAYS else ["torch", "onnxruntime"]
    for library in libraries:
        pytest.importorskip(library)
    peers = [suites.PEERS[library] for library in libraries]
    plan = suites.Plan(None, peers, peers_only=False, effort=measure.Effort(rounds=1))
    record = plan.race(name, SMALL[name], [suites.COMPILED, *peers])
    assert report.faults(record) == []
    assert report.ratio(record) is not None


@pytest.mark.parametrize("name", [*workloads.NETWORKS, *workloads.ARRAYS])
def test_every_variant_changes_sizes_that_the_workload_has(name):
    usual, variants = workloads.WORKLOADS[name].sizes, workloads.variants(name)
    assert all(0 < size != usual[key] for changed in variants.values() for key, size in changed.items())
    assert all(size % 2 for size in variants["odd"].values())


@pytest.mark.parametrize("script", ["calls", "exported", "gpu", "ranks", "session", "sizes"])
def test_the_other_scripts_find_what_they_import(script):
    pytest.importorskip("torch")
    pytest.importorskip("onnxruntime")
    assert callable(importlib.import_module(f"benchmarks.{script}").main)


def made_up(name, times):
    """A record from each contestant's seconds for a call, and for its first three."""
    rest = {"cores": 1, "cold_seconds": 1.0, "warm_seconds": None, "peak_bytes": 2**20, "dtype": "float32"}
    found = {label: {"seconds": call, "three_calls_seconds": start} | rest for label, (call, start) in times.items()}
    return {"title": name, "name": name, "flops": 0, "agree": True, "results": found}


def test_pytorchs_code_is_reported_against_its_limits():
    record = made_up("mlp", {report.BRIDGED: (45e-6, 2.0), report.OURS: (40e-6, 1.0), "torch.compile": (1e-3, 10.0)})
    text = report.render({"suite": "pytorch", "machine": MACHINE, "records": [record]})
    times, starts = (line.replace("|", " ").split() for line in text.splitlines() if line.startswith("| mlp"))
    assert times[-2:] == ["60.0", "75%"]
    assert starts[1:] == ["2.00", "1.00", "10.00", "20%"]


def test_one_chart_has_every_workload(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import charts

    names = [*workloads.STEPS, *workloads.NETWORKS, *workloads.ARRAYS]
    entrants = [suites.COMPILED, *suites.PEERS.values()]
    records = [made_up(name, {one.label: (1, 1) for one in entrants if suites.competes(one, name)}) for name in names]
    charts.draw({"suite": "all", "machine": MACHINE, "records": records}, tmp_path / "chart.svg")
    chart = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert [name for name in [*names, *(one.label for one in entrants)] if f">{name}<" not in chart] == []
