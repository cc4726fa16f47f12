"""The cases that the `onnx` package generates for single operators. Each gives the right numbers or is refused."""

import collections
import copy
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import gradkiln as gk

onnx = pytest.importorskip("onnx")

GROUP = 60
IN_ANOTHER_PRECISION = r"test_(dft_inverse(_opset19)?|attention_4d_causal_fp16_expanded)$"
"""We compute in float32. The stored transforms were made in float64, and the attention was rounded at every step."""


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def arrays(values):
    return [onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]


def check_random(case, inputs, results, expected):
    """The stored numbers are one runtime's draws, so only what every draw shares can be compared."""
    for result, stored in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (stored.shape, stored.dtype)
    if "dropout" in case.name:
        kept = results[0] != 0
        np.testing.assert_allclose(results[0], kept * inputs[0] / (1 - inputs[1]), rtol=1e-6)
        assert 0 < kept.sum() < kept.size
        assert all(np.array_equal(mask, kept) for mask in results[1:])
    else:
        assert set(results[0].tolist()) <= {0, 1}


def check(case, run, slack, places):
    """Whether the stored numbers were reproduced, or else what was checked in their place.

    Each number of a Fourier transform may be off by so many last `places` of the largest. The stored zeros are exact.
    """
    outcome = "passed"
    for inputs, expected in case.data_sets:
        inputs, expected = arrays(inputs), arrays(expected)
        results = [np.asarray(result) for result in run(inputs)]
        if re.match(r"test_(bernoulli|training_dropout(?!_zero))", case.name):
            check_random(case, inputs, results, expected)
            return "random"
        if re.match(r"test_logsoftmax_small_log_probability(?!_float16).*_expanded", case.name):
            # These graphs take the logarithm of a sum that rounds to 1, so no runtime can reach the stored numbers.
            from onnx.reference import ReferenceEvaluator

            names = [entry.name for entry in case.model.graph.input]
            expected, outcome = ReferenceEvaluator(case.model).run(None, dict(zip(names, inputs))), "as the reference"
        for result, stored in zip(results, expected, strict=True):
            relative, absolute = case.rtol, case.atol + slack
            if stored.dtype.name == "bfloat16":  # As ONNX's own runner compares them.
                assert result.dtype == stored.dtype
                result, stored, relative = result.astype(np.float32), stored.astype(np.float32), max(relative, 2**-6)
            if re.match(IN_ANOTHER_PRECISION, case.name):
                absolute, outcome = np.spacing(np.abs(stored).max()), "to the last bit"
            if re.match("test_(dft|stft)", case.name):
                absolute = max(absolute, places * np.spacing(np.abs(stored).max()))
            np.testing.assert_allclose(result, stored, relative, absolute, err_msg=case.name, strict=True)
    return outcome


def outcomes(cases, prepare, slack=0, places=0):
    found = collections.defaultdict(list)
    for case in cases:
        gk.random.seed(0)
        try:
            found[check(case, prepare(case), slack, places)].append(case)
        except gk.onnx.UnsupportedError:
            found["refused"].append(case)
        except Exception as error:
            error.add_note(case.name)
            raise
    print({outcome: len(members) for outcome, members in found.items()})
    return found


def test_every_case_is_right_or_refused(cases):
    found = outcomes(cases, lambda case: gk.onnx.Backend.prepare(case.model).run)
    assert len(found["passed"]) >= 1600
    covered = {node.op_type for case in found["passed"] for node in case.model.graph.node}
    assert len(covered) >= 150


def of_first_input(case):
    """The model as a function of its first input, and that input. The others may decide shapes, so they are fixed."""
    model = gk.onnx.load(case.model)
    ((inputs, _),) = case.data_sets
    inputs = list(map(np.asarray, arrays(inputs)))
    inputs = [gk.tensor(own, dtype=own.dtype) if own.dtype.name == "bfloat16" else own for own in inputs]

    def function(*first):
        result = model.train()(*first, *inputs[1:])
        return result if isinstance(result, tuple) else (result,)

    return function, inputs[:1]


def traceable(cases):
    """The cases as written, not spelled out in other operators, whose results have shapes that data does not decide."""
    return [
        case
        for case in cases
        if not re.search("_expanded|test_nonzero", case.name) and gk.onnx.Backend.is_compatible(case.model)
    ]


def compile_together(cases):
    """Each case's results, or its refusal, from one compiled call."""
    functions, inputs = zip(*map(of_first_input, cases))
    names, refusals = [case.name for case in cases], {}

    def run_all(inputs):
        results = {}
        for name, function, first in zip(names, functions, inputs):
            try:
                results[name] = function(*first)
            except gk.onnx.UnsupportedError as error:
                refusals[name] = error
        return results

    with gk.no_grad():
        return gk.jit(run_all)(inputs) | refusals


@pytest.mark.slow
def test_compiled_cases(cases):
    cases, results = traceable(cases), {}
    for start in range(0, len(cases), GROUP):
        results |= compile_together(cases[start : start + GROUP])

    def prepare(case):
        if isinstance(results[case.name], Exception):
            raise results[case.name]
        return lambda inputs: results[case.name]

    assert len(outcomes(cases, prepare, places=1)["passed"]) >= 1000


@pytest.mark.slow
def test_cases_saved_again(cases, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    def prepare(case):
        function, first = of_first_input(case)
        gk.onnx.save(function, *first, path=tmp_path / "case.onnx")
        return lambda inputs: onnxruntime.InferenceSession(tmp_path / "case.onnx").run(
            None, dict(zip(["input"], first))
        )

    # ONNX Runtime's own float32 Tanh is an ulp off near -1, which GELU's 1 + tanh magnifies.
    # Its Python interface takes and gives no bfloat16.
    cases = [case for case in traceable(cases) if not re.search("bf16|bfloat16", case.name.lower())]
    assert len(outcomes(cases, prepare, slack=1e-6, places=8)["passed"]) >= 1000


def follows_sizes(case):
    """Whether one trace serves two sets of sizes. At each of several, results and errors are those of fixed sizes."""
    proto = copy.deepcopy(case.model)
    for entry in proto.graph.input:
        entry.type.tensor_type.ClearField("shape")
    model, inputs = gk.onnx.load(proto), list(map(np.asarray, arrays(case.data_sets[0][0])))
    first = inputs[0].shape if inputs else ()
    varying = {f"x{at}": own for at, own in enumerate(inputs) if at == 0 or own.ndim > 1 or own.shape == first}

    def function(**given):
        result = model(*[given.get(f"x{at}", own) for at, own in enumerate(inputs)])
        return result if isinstance(result, tuple) else (result,)

    def outcome(run, change):
        gk.random.seed(0)
        resized = {name: np.resize(own, [n + change * (n > 1) for n in own.shape]) for name, own in varying.items()}
        try:
            with gk.no_grad():
                return list(map(np.asarray, run(**{name: gk.tensor(own) for name, own in resized.items()})))
        except (IndexError, ValueError) as error:
            return type(error)

    axes = {name: {axis: f"n{n}" for axis, n in enumerate(own.shape) if n > 1} for name, own in varying.items()}
    bounds = {f"n{n}": n + 3 for own in varying.values() for n in own.shape if n > 1}
    compiled, counts = gk.jit(function, dynamic_axes=axes, max_sizes=bounds), []
    for change in (0, 1, -1, 2):
        found, expected = outcome(compiled, change), outcome(gk.jit(function), change)
        counts.append(compiled.trace_count)
        if isinstance(found, type) or isinstance(expected, type):
            assert found is expected
            continue
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair, max(case.rtol, 1e-4), 1e-5, strict=True)
    return counts[0] == counts[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:jit")
def test_cases_with_run_time_sizes(cases, on_numpy):
    followed = 0
    for case in traceable(cases):
        try:
            followed += follows_sizes(case)
        except gk.onnx.UnsupportedError:
            continue
        except Exception as error:
            error.add_note(case.name)
            raise
    assert followed >= 900


def test_the_docs_list_the_operators():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    table = page.split("## Operators")[1].split("\n## ")[0]
    rows = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")]
    listed = [name for row in rows for name in re.findall(r"`([\w.]+)`", row)]
    assert sorted(listed) == sorted(name.split(".")[-1] for name in gk.onnx.supported_operators())
