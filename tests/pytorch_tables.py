"""PyTorch's own tables of operators, modules and optimisers, as cases to run with and without `gk.jit`."""

import collections
import copy
import functools
import random
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

import gradkiln as gk

AGREES, REFUSED, WRONG = "agree", "refused", "wrong"
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-8, torch.complex64: 1e-4, torch.complex128: 1e-8}
TOLERANCES |= {dtype: 8 * torch.finfo(dtype).eps for dtype in (torch.float16, torch.bfloat16)}
"""Relative to an element, or a tenth of this relative to the largest of its tensor and to 1."""
ILL_CONDITIONED = 100


class Case(NamedTuple):
    """`function` takes any of `calls`, which are lists of tensors that differ only in their values."""

    title: str
    function: Callable
    calls: list


class Verdict(NamedTuple):
    outcome: str
    reason: str = ""


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def quietly(function):
    """Making the samples draws many of PyTorch's warnings."""

    @functools.wraps(function)
    def quiet(*arguments):
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments)

    return quiet


def is_tensor(value):
    return isinstance(value, torch.Tensor)


def copy_of(tensor):
    """With the same strides, in a storage of its own."""
    if tensor.layout is not torch.strided:
        return tensor
    storage, geometry = tensor.untyped_storage().clone(), (tensor.storage_offset(), tensor.shape, tensor.stride())
    found = tensor.new_empty(0).set_(storage, *geometry)
    return (found.conj() if tensor.is_conj() else found).requires_grad_(tensor.requires_grad)


def with_gradients(results, sources):
    """The results without their graph, and the gradients of a sum that gives each element its own weight."""
    results, sources = pytree.tree_leaves(results), [own for own in sources if own.requires_grad]
    live = [own for own in results if is_tensor(own) and own.requires_grad]
    weights = [(torch.arange(own.numel()) * 3 % 7 - 2.5).to(own.dtype).reshape(own.shape) for own in live]
    weights = [own * 0.5 + 1j if own.is_complex() else own for own in weights]
    gradients = torch.autograd.grad(live, sources, weights, allow_unused=True) if live and sources else ()
    return [own.detach() if is_tensor(own) else own for own in results], gradients


def assert_agree(found, expected, slack=1):
    found, expected = pytree.tree_leaves(found), pytree.tree_leaves(expected)
    assert len(found) == len(expected)
    tolerance = slack * max([TOLERANCES.get(own.dtype, 0) for own in expected if is_tensor(own)], default=0)
    for number, (ours, theirs) in enumerate(zip(found, expected)):
        if not is_tensor(theirs):
            assert ours == theirs or (ours != ours and theirs != theirs), f"result {number}: {ours} for {theirs}"
            continue
        relative = tolerance if theirs.dtype in TOLERANCES else 0
        scale = theirs.detach().abs().nan_to_num(0, 0, 0).double().numpy().max(initial=1).item() if relative else 0
        torch.testing.assert_close(
            ours, theirs, rtol=relative, atol=relative * scale / 10, equal_nan=True, msg=f"result {number}: {{}}".format
        )


def judged(title, compare):
    """A refusal is a NotImplementedError, or a function that says that it stays in PyTorch."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "jit: ")
        try:
            compare()
        except (NotImplementedError, Warning) as error:
            return Verdict(REFUSED if "jit: " in str(error) else WRONG, f"{title}: {error}")
        except Exception as error:
            return Verdict(WRONG, f"{title}: {type(error).__name__}: {error}")
    return Verdict(AGREES)


def _in_float64(tensor):
    if tensor.dtype not in TOLERANCES:
        return tensor
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64)).requires_grad_(tensor.requires_grad)


def allowing_for_conditioning(compare):
    """Some samples magnify rounding errors. Such a one must agree in float64, and roughly in float32."""
    try:
        compare(slack=1, is_wide=False)
    except AssertionError:
        compare(slack=ILL_CONDITIONED, is_wide=False)
        compare(slack=1, is_wide=True)


def _compare_case(case, *, slack, is_wide):
    compiled = gk.jit(case.function)
    for tensors in case.calls:
        tensors = [*map(_in_float64, tensors)] if is_wide else tensors
        expected = case.function(*(theirs := [*map(copy_of, tensors)]))
        compiled(*map(copy_of, tensors))
        traces = compiled.trace_count
        found = compiled(*(ours := [*map(copy_of, tensors)]))
        if compiled.trace_count != traces:
            raise NotImplementedError("jit: it is traced on every call")
        assert_agree((found, ours), (expected, theirs), slack)


def together(cases):
    """One case for several, so that the C compiler runs once."""
    ends = np.cumsum([len(case.calls[0]) for case in cases]).tolist()
    parts = [(case.function, end - len(case.calls[0]), end) for case, end in zip(cases, ends)]
    calls = [[own for case in cases for own in case.calls[turn]] for turn in (0, -1)]

    def function(*tensors):
        return [part(*tensors[start:end]) for part, start, end in parts]

    return Case(" and ".join(case.title for case in cases), function, calls)


def worst(verdicts):
    return max(verdicts, key=lambda own: (AGREES, REFUSED, WRONG).index(own.outcome), default=None)


def verdict_on(cases):
    return worst(
        [
            judged(case.title, functools.partial(allowing_for_conditioning, functools.partial(_compare_case, case)))
            for case in cases
        ]
    )


def report(kind, verdicts):
    """Prints the counts and each failure, and gives the counts."""
    counts = collections.Counter(own.outcome for own in verdicts.values())
    print(f"\n{kind}: {counts[AGREES]} agree, {counts[REFUSED]} refused, {counts[WRONG]} wrong")
    for name, (outcome, reason) in verdicts.items():
        if outcome != AGREES:
            print(f"  {outcome} {name}, {' '.join(reason.split())[:260]}")
    return counts


def chosen(items, most):
    """Spread evenly, with the last among them."""
    return items if len(items) <= most else [items[(turn + 1) * len(items) // most - 1] for turn in range(most)]


def _draws(function, *arguments, **keywords):
    """None if it raises."""
    before = torch.get_rng_state()
    try:
        function(*arguments, **keywords)
    except Exception:
        return None
    return not before.equal(torch.get_rng_state())


def _valid(title, function, calls):
    """A case of the calls in which PyTorch neither raises nor draws, if there are any."""
    calls = [own for own in calls if _draws(function, *map(copy_of, own)) is False]
    return [Case(title, function, calls)] if calls else []


def _other_values(tensor, other):
    """From the sample under another seed. What is not random there is changed here."""
    if tensor.layout is not torch.strided or 0 in tensor.stride() or not tensor.numel():
        return tensor
    if is_tensor(other) and other.shape == tensor.shape and not other.equal(tensor):
        values = other
    elif tensor.dtype in TOLERANCES:
        values = tensor * 0.75
    else:
        values = ~tensor if tensor.dtype is torch.bool else tensor
    changed = copy_of(tensor)
    changed.detach().copy_(values.detach())
    return changed


def _template(first, second):
    """The tensors of two calls, and a function that puts such tensors in their places in `first`."""
    leaves, others = pytree.tree_leaves(first), pytree.tree_leaves(second)
    places = [at for at, own in enumerate(leaves) if is_tensor(own)]
    others = others if len(others) == len(leaves) else leaves
    calls = [[leaves[at] for at in places], [_other_values(leaves[at], others[at]) for at in places]]

    def built(value, tensors):
        if isinstance(value, dict):
            return {name: built(own, tensors) for name, own in value.items()}
        if type(value) in (list, tuple):
            return type(value)([built(own, tensors) for own in value])
        return next(tensors) if type(value) is _Hole else value

    skeleton = pytree.tree_map_only(torch.Tensor, lambda _: _Hole(), first)
    return calls, lambda tensors: built(skeleton, iter(tensors))


class _Hole:
    """The place of a tensor."""


def _values_alone(results):
    """Without a gradient, which would show which of equal elements was taken."""
    return pytree.tree_leaves(results)[0].detach()


UNIQUE_PARTS_WITH_TIES = dict.fromkeys(["topk", "kthvalue", "mode", "sort", "msort"], _values_alone)
"""What to compare of results that are not unique."""


_CHANGE_SHAPES = ("as_strided", "resize_", "resize_as_", "squeeze", "t", "transpose", "unsqueeze")


def _unseeded(function, *arguments, **keywords):
    return function(*arguments, **keywords)


@functools.cache
def operators():
    """By name. Their module takes seconds to import, so this waits until a test needs it."""
    from torch.testing._internal import common_methods_invocations as table

    table.wrapper_set_seed = _unseeded  # Seeding keeps a function from being compiled. No sample that draws is used.
    return {own.full_name: own for own in table.op_db if not own.has_nondeterministic_output}


def _samples(operator, dtype, seed):
    seed_all(seed)
    is_differentiable = operator.supports_autograd and dtype in operator.supported_backward_dtypes("cpu")
    return list(operator.sample_inputs("cpu", dtype, is_differentiable and dtype in TOLERANCES, set_seed=False))


@quietly
def is_deterministic(name):
    operator = operators()[name]
    return not any(
        _draws(operator.op, own.input, *own.args, **own.kwargs) for own in _samples(operator, torch.float32, 0)
    )


def _forms(operator, dtype, number, first, second):
    """The cases of one sample: with its gradients, in place, and with `out=`."""
    calls, filled = _template(*[(own.input, own.args, own.kwargs) for own in (first, second)])
    unique = {} if dtype in (torch.float32, torch.float64) else UNIQUE_PARTS_WITH_TIES
    part, pure, in_place = unique.get(operator.name, lambda results: results), operator.op, operator.inplace_variant

    def call(function, tensors, **more):
        subject, arguments, keywords = filled(tensors)
        return function(subject, *arguments, **keywords, **more)

    cases = _valid(f"sample {number}", lambda *own: with_gradients(part(call(pure, own)), own), calls)
    if not cases:
        return []
    calls = [[own.detach() for own in tensors] for tensors in cases[0].calls]
    if in_place is not None and not first.broadcasts_input:
        # A function that changes the shape of its argument stays in PyTorch, so these change a copy.
        own_copy = torch.clone if operator.name in _CHANGE_SHAPES else lambda tensor: tensor
        cases += _valid(f"sample {number} in place", lambda x, *rest: call(in_place, [own_copy(x), *rest]), calls)
    results = call(pure, [*map(copy_of, calls[0])])
    results, is_one = pytree.tree_leaves(results), is_tensor(results)
    if operator.supports_out and operator.name not in unique and results and all(map(is_tensor, results)):
        outs, count = [torch.zeros_like(own) for own in results], len(calls[0])

        def into(*own):
            return call(pure, own[:count], out=own[count] if is_one else own[count:])

        # An `out` of another shape would be resized, which is the same in PyTorch but stays there.
        shapes = [own.shape for own in results]
        fitting = [own for own in calls if _shapes(call(pure, [*map(copy_of, own)])) == shapes]
        cases += _valid(f"sample {number} with out=", into, [own + outs for own in fitting])
    return cases


def _shapes(results):
    return [own.shape for own in pytree.tree_leaves(results)]


@quietly
def operator_cases(name, dtype, most):
    """A list of cases for each of at most `most` samples. Samples that draw are left out."""
    operator = operators()[name]
    if dtype not in operator.supported_dtypes("cpu"):
        return []
    first, second = _samples(operator, dtype, 0), _samples(operator, dtype, 1)
    pairs = list(enumerate(zip(first, second if len(second) == len(first) else first)))
    return [cases for number, pair in chosen(pairs, most) if (cases := _forms(operator, dtype, number, *pair))]


@functools.cache
def modules():
    from torch.testing._internal.common_modules import module_db

    return {own.name: own for own in module_db}


def _module_samples(info, is_training, seed):
    seed_all(seed)
    return info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=is_training)


def _compare_module(module, calls, filled, *, slack, is_wide):
    def program(module):
        def function(*tensors):
            arguments, keywords = filled(tensors)
            return with_gradients(module(*arguments, **keywords), [*tensors, *module.parameters()])

        return function

    module, twin = (copy.deepcopy(module).to(torch.float64 if is_wide else torch.float32) for _ in range(2))
    eager, compiled = program(module), gk.jit(program(twin))
    for tensors in calls:
        tensors = [*map(_in_float64, tensors)] if is_wide else tensors
        for _ in range(2):
            traces = compiled.trace_count
            assert_agree(compiled(*map(copy_of, tensors)), eager(*map(copy_of, tensors)), slack)
            assert_agree(dict(twin.state_dict()), dict(module.state_dict()), slack)
        if compiled.trace_count != traces:
            raise NotImplementedError("jit: it is traced on every call")


@quietly
def module_verdict(name, most):
    """In both modes: results, gradients of inputs and parameters, and buffers. Samples that draw are left out."""
    info, comparisons = modules()[name], []
    for is_training in (False, True) if info.train_and_eval_differ else (True,):
        pairs = zip(_module_samples(info, is_training, 0), _module_samples(info, is_training, 1))
        for number, pair in enumerate(pairs):
            calls, filled = _template(*[(own.forward_input.args, own.forward_input.kwargs) for own in pair])
            made = pair[0].constructor_input
            module = info.module_cls(*made.args, **made.kwargs).train(is_training)

            def forward(*tensors, module=module, filled=filled):
                arguments, keywords = filled(tensors)
                return module(*arguments, **keywords)

            for case in _valid(f"sample {number}, training={is_training}", forward, calls):
                comparisons.append((case.title, functools.partial(_compare_module, module, case.calls, filled)))
    comparisons = chosen(comparisons, most)
    return worst([judged(title, functools.partial(allowing_for_conditioning, own)) for title, own in comparisons])


@functools.cache
def optimizers():
    from torch.testing._internal.common_optimizers import optim_db

    return {own.name: own for own in optim_db}


STEPS, MOST_TRACES = 10, 3


def _train(stage, kind, options, is_sparse, is_scheduled):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(shape)) for shape in ((4, 3), (3, 2))]
    optimizer = kind(weights, **copy.deepcopy(options))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) if is_scheduled else None

    @stage
    def step(x):
        def closure():
            optimizer.zero_grad()
            loss = ((x @ weights[0]).tanh() @ weights[1] - 1).square().mean()
            loss.backward()
            for own in weights if is_sparse else ():
                own.grad = own.grad.to_sparse()
            return loss.detach()

        return optimizer.step(closure)

    losses = []
    for x in torch.randn(STEPS, 5, 4):
        losses.append(step(x.clone()))
        if scheduler is not None:
            scheduler.step()
    return step, (losses, weights, optimizer.state_dict()["state"])


def _compare_optimizer(*settings):
    expected = _train(lambda function: function, *settings)[1]
    step, found = _train(gk.jit, *settings)
    assert_agree(found, expected)
    assert step.trace_count <= MOST_TRACES, f"{step.trace_count} traces"


def optimizer_verdict(name, most):
    """Ten steps with each set of options in each form, of which every other has a scheduler."""
    info, comparisons = optimizers()[name], []
    samples = [own for own in info.optim_inputs_func(device="cpu") if not own.kwargs.get("capturable")]
    forms = [own for own in ("foreach", "fused") if own in info.supported_impls]
    for turn, form in enumerate([{}, *[{own: True} for own in forms]]):
        for number, sample in enumerate(chosen(samples, most)):
            settings = info.optim_cls, sample.kwargs | form, info.only_supports_sparse_grads, (turn + number) % 2 == 0
            if form == {"foreach": True} and any(map(is_tensor, pytree.tree_leaves(sample.kwargs))):
                continue  # PyTorch allows that on a GPU alone.
            comparisons.append((f"{sample.desc} {form}", functools.partial(_compare_optimizer, *settings)))
    return worst([judged(*own) for own in comparisons])
