"""float16 and bfloat16 store numbers, and arithmetic reads them as float32."""

import copy
import pickle

import numpy as np
import pytest
from export_support import run_self_test
from numpy.testing import assert_allclose, assert_array_equal

import gradkiln as gk
from gradkiln import nn, optim

torch = pytest.importorskip("torch")
pytest.importorskip("ml_dtypes")
both = pytest.mark.parametrize("name", ["float16", "bfloat16"])


@both
def test_every_value_and_every_tie_converts_as_in_pytorch(name, staged):
    bits = np.arange(2**16).astype(np.int16)
    wide = torch.tensor(bits).view(getattr(torch, name)).float().numpy()
    with np.errstate(all="ignore"):
        ties = np.float32((wide[1:].astype(float) + wide[:-1]) / 2)
        near = np.concatenate(
            [wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([65520, 3.4e38])]
        )
    convert = staged(lambda half, x: (half.float(), x.astype(name)))
    widened, rounded = convert(gk.asarray(bits.view(getattr(gk, name))), gk.asarray(near))
    assert_array_equal(widened, wide)
    assert rounded.dtype == getattr(gk, name)
    assert_array_equal(rounded.float(), torch.tensor(near).to(getattr(torch, name)).float())


@both
def test_moving_keeps_the_type_and_arithmetic_gives_float32(name, staged):
    def use(x):
        x[0] += 1
        moved = (
            x.T[1],
            gk.concat([x, x]),
            x[gk.asarray([1, 1])],
            gk.zeros_like(x),
            gk.vmap(lambda row: row)(x),
            x.clone(),
        )
        return moved, (x * x, -x, gk.floor(x / 7), x.sum(), x.mean(0), x @ x.T, gk.softmax(x), x.max(), gk.cumsum(x))

    values = np.float32([[255, 512, 60000 // 256 * 256], [0.5, -3, 1024]])
    (moved, computed), expected = staged(use)(gk.asarray(values, name)), use(gk.asarray(values))
    assert {own.dtype for own in moved} == {getattr(gk, name)} and {own.dtype for own in computed} == {gk.float32}
    for own, wanted in zip([*moved, *computed], [*expected[0], *expected[1]]):
        if own.dtype == gk.float32:
            assert_allclose(own, wanted, rtol=5e-3)
        else:
            assert_array_equal(own.float(), wanted.astype(name).float())


def test_nothing_is_computed_in_them():
    for call in (lambda: gk.random.normal(size=3, dtype="float16"), lambda: gk.sum(gk.ones(3), dtype=gk.float16)):
        with pytest.raises(TypeError, match="only stores numbers"):
            call()


def network():
    layers = nn.Embedding(300, 16), nn.Conv1d(6, 32, 3, padding=1), nn.BatchNorm1d(32), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(512, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 10))


TOKENS = np.random.default_rng(0).integers(300, size=(4, 6))


@both
def test_a_module_predicts_and_trains(name, staged):
    model = network().to(name)
    twin = copy.deepcopy(model).float()
    optimizers = [optim.Adam(own.parameters(), lr=0.01, eps=1e-3) for own in (model, twin)]

    def step(model, optimizer):
        optimizer.zero_grad()
        (loss := (model(gk.asarray(TOKENS)) ** 2).mean()).backward()
        optimizer.step()
        return loss

    assert_allclose(staged(step)(model, optimizers[0]).item(), step(twin, optimizers[1]).item(), rtol=1e-5)
    for own, other in zip(model.parameters(), twin.parameters()):
        assert own.dtype == own.grad.dtype == getattr(gk, name)
        assert optimizers[0].state[own]["exp_avg"].dtype == gk.float32
        assert_allclose(own.detach().float(), other.detach(), rtol=gk.finfo(own).eps, atol=1e-4)


@both
def test_checkpoints_are_half_the_size_and_widen_by_default(name, tmp_path):
    model = network()
    gk.save(model, tmp_path / "whole")
    gk.save(model.to(name), tmp_path / "half")
    assert (tmp_path / "half").stat().st_size < 0.52 * (tmp_path / "whole").stat().st_size
    weight, key = model[4].weight.detach(), "4.weight"
    assert_array_equal(gk.load(tmp_path / "half")[key].numpy(), weight.float().numpy(), strict=True)
    gk.load(tmp_path / "half", into=(other := network().to(name)))
    for found in (gk.load(tmp_path / "half", widen=False)[key], other[4].weight, pickle.loads(pickle.dumps(weight))):
        assert found.dtype == weight.dtype and gk.array_equal(found, weight)
    theirs = pytest.importorskip("safetensors.torch").load_file(tmp_path / "half")[key]
    assert theirs.dtype == getattr(torch, name) and np.array_equal(theirs.float(), weight.float())


@pytest.mark.parametrize(("name", "target"), [("float16", "scalar"), ("bfloat16", "host")])
def test_exported_weights_are_half_the_size(name, target, tmp_path):
    model, sizes = network().eval(), []
    for own in (model, copy.deepcopy(model).to(name)):
        export = gk.export_c(own, TOKENS[:1], path=tmp_path, weights="file", target=target, self_test=True)
        sizes.append((tmp_path / "model.weights").stat().st_size)
    run_self_test(export)
    assert sizes[1] < 0.52 * sizes[0]
    run_self_test(export := gk.export_c(own, TOKENS[:1], path=tmp_path, target=target, self_test=True))
    assert "uint16_t" in (tmp_path / "model.c").read_text() and export.workspace_bytes < sizes[1] / 2


def test_nextafter_takes_no_step_that_the_type_cannot_hold():
    with pytest.raises(TypeError, match="nextafter: got float16"):
        gk.nextafter(gk.ones(1, gk.float16), 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gradients_from_many_uses_are_summed_in_float32(dtype, staged):
    weight, terms = gk.ones((), dtype), gk.full(4096, 0.125)
    looped = gk.grad(lambda weight: gk.scan(lambda total, x: (total + weight * x, None), 0.0, terms)[0])
    unrolled = gk.grad(lambda weight: sum(weight * x for x in terms[:512]))
    assert staged(looped)(weight).item() == 512 and unrolled(weight).item() == 64


def test_a_numpy_array_of_bfloat16_under_jit():
    array = np.ones(3, gk.bfloat16)
    doubled = gk.jit(lambda: gk.asarray(array) * 2)
    assert doubled().tolist() == doubled().tolist() == [2, 2, 2]
    array[0] = 4
    assert doubled().tolist() == [8, 2, 2]
