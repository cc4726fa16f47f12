"""Random nests of loops and branches, whose carries are multiplied, written to and exchanged, against PyTorch.

A program changes three square matrices of small whole numbers, so that its values are exact in any order of addition.
"""

import random

import numpy as np
import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")

GROUP = 5
SIZES = [3, 8, 18]


def written(array, index, value):
    array = array.clone()
    array[index] = value
    return array


# Each makes a new matrix from two, and the counter of the innermost loop.
OPERATIONS = {
    "same": lambda a, b, i: a,
    "transposed": lambda a, b, i: a.T,
    "sum": lambda a, b, i: (a + 2 * b) % 7,
    "product": lambda a, b, i: (a @ b) % 7,
    "transposed product": lambda a, b, i: (a.T @ b + a) % 7,
    "row totals": lambda a, b, i: (a + b.sum(1)) % 7,
    "row write": lambda a, b, i: written(a, i, b[i - 1]),
    "column write": lambda a, b, i: written(a, (slice(None), 1), b[i]),
    "shift": lambda a, b, i: written(a, slice(1, None), b[:-1]),
    "element write": lambda a, b, i: written(a, (i, 0), (a[0, i] + b[i, 1]) % 7),
}
NESTS = ["fori_loop", "scan", "while_loop", "cond", "checkpoint"]


def random_block(chance, depth):
    block = []
    for _ in range(chance.randint(1, 3)):
        if depth and chance.random() < 0.5:
            block.append((chance.choice(NESTS), random_block(chance, depth - 1), random_block(chance, 0)))
        elif chance.random() < 0.15:
            block.append(("exchange", chance.sample(range(3), 3)))
        else:
            block.append((chance.choice(list(OPERATIONS)), *chance.choices(range(3), k=3)))
    return block


def is_even(state):
    return state[0][0, 1] % 2 == 0


def trips(state):
    return state[1][1, 0] % 3


def in_python(kind, body, other, state, i):
    if kind == "cond":
        return (body if is_even(state) else other)(state, i)
    if kind == "checkpoint":
        return body(state, i)
    if kind == "while_loop":
        for _ in range(int(trips(state).detach())):
            state = body(state, i)
        return state
    stack = []
    for step in range(3):
        stack.append(other(state, step)[0])
        state = body(state, step)
    return (*state[:2], (state[2] + sum(stack)) % 7) if kind == "scan" else state


def in_gradkiln(kind, body, other, state, i):
    if kind == "cond":
        return gk.cond(is_even(state), lambda state: body(state, i), lambda state: other(state, i), state)
    if kind == "checkpoint":
        return gk.checkpoint(lambda state: body(state, i))(state)
    if kind == "while_loop":
        start = (trips(state), state)
        return gk.while_loop(lambda pair: pair[0] > 0, lambda pair: (pair[0] - 1, body(pair[1], i)), start, 2)[1]
    if kind == "fori_loop":
        return gk.fori_loop(0, 3, lambda step, state: body(state, step), state)
    state, stack = gk.scan(lambda state, step: (body(state, step), other(state, step)[0]), state, gk.arange(3))
    return (*state[:2], (state[2] + stack.sum(0)) % 7)


def interpreter(block, nest):
    def run(state, i):
        for kind, *details in block:
            if kind in NESTS:
                state = nest(kind, *(interpreter(inner, nest) for inner in details), state, i)
            elif kind == "exchange":
                state = tuple(state[place] for place in details[0])
            else:
                place, first, second = details
                state = (*state[:place], OPERATIONS[kind](state[first], state[second], i), *state[place + 1 :])
        return state

    return run


def total(state, weights):
    """Some results are left out, so that the compiler meets unused work."""
    return sum((matrix * weight).sum() for matrix, weight in zip(state, weights))


def make(seed):
    """The program, its arguments, and PyTorch's total and gradient."""
    chance = random.Random(seed)
    block, size = random_block(chance, 2) + random_block(chance, 2), chance.choice(SIZES)
    numbers = np.random.default_rng(seed).integers(0, 7, (6, size, size)).astype(float)
    start, weights = numbers[:3], numbers[3 : 3 + chance.randint(1, 3)]
    leaf = torch.tensor(start, requires_grad=True)
    expected = total(interpreter(block, in_python)(tuple(leaf), 1), torch.tensor(weights))
    return block, (start, weights), (expected.item(), torch.autograd.grad(expected, leaf)[0].numpy())


def outcomes(block, start, weights):
    def loss(start):
        return total(interpreter(block, in_gradkiln)(tuple(start), 1), weights)

    # The copy keeps the plain run from being merged with the one that saves values.
    return loss(start % 7), *gk.value_and_grad(loss)(start)


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(GROUP, 200, GROUP))])
def test_random_control_flow(first):
    blocks, arguments, expectations = zip(*map(make, range(first, first + GROUP)))
    compiled = gk.jit(lambda arguments: [outcomes(block, *own) for block, own in zip(blocks, arguments)])
    for _ in range(2):  # The second call finds the arena as the first left it.
        for block, found, (value, gradient) in zip(blocks, compiled(arguments), expectations, strict=True):
            assert found[0].item() == found[1].item() == value, block
            # Gradients are whole numbers too, but can pass 2⁵³.
            np.testing.assert_allclose(found[2], gradient, 0, 1e-13 * np.abs(gradient).max(), err_msg=str(block))
