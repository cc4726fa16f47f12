"""Views, joins, indexing and creation."""

import numpy as np
from operations.records import Bad, Record, call, uniform

import gradkiln as gk

VECTOR, MATRIX, CUBE, EMPTY = uniform(4), uniform(2, 3), uniform(2, 3, 2), uniform(0, 3)
POSITIONS = np.array([2, 0, 2, -1])
MASK = np.array([[True, False, True], [False, False, True]])


def same(name, *samples, bad=(), edges=(), **fields):
    """A function that NumPy has under the same name. `bad` holds (call, error, what follows the name)."""
    refusals = [Bad(arguments, error, f"{name}: .*{message}") for arguments, error, message in bad]
    return Record(name, getattr(gk, name), getattr(np, name), list(samples), refusals, list(edges), **fields)


def joining(name, *samples, **fields):
    record = same(name, *samples, **fields)
    ours, theirs = record.function, record.reference
    record.function = lambda *arrays, **keywords: ours(arrays, **keywords)
    record.reference = lambda *arrays, **keywords: theirs(arrays, **keywords)
    return record


def written(x, value, *index):
    x = x.copy()
    x[index] = value
    return x


def accumulated(x, value, *index):
    x = x.copy()
    np.add.at(x, index, value)
    return x


WRITES = [
    call(MATRIX, uniform(3), 1),
    call(MATRIX, uniform(2, 1), slice(None), slice(None, None, -2)),
    call(MATRIX, uniform(2, 4), slice(None), POSITIONS),
    call(CUBE, uniform(2, 3), np.array([1, 1]), slice(None), 0),
    call(MATRIX, uniform(), MASK),
    call(CUBE, uniform(2), MASK),
]
BAD_WRITES = [
    Bad(call(MATRIX, uniform(2), 0), ValueError, r"value of shape \(2,\) does not broadcast"),
    Bad(call(MATRIX, 1.0, np.array([2])), IndexError, "index 2 is out of range"),
]

RECORDS = [
    same(
        "reshape",
        call(MATRIX, (3, -1)),
        call(uniform(1), ()),
        bad=[(call(MATRIX, (4, -1)), ValueError, "cannot make shape"), (call(MATRIX, 5), ValueError, "cannot make")],
        edges=[call(EMPTY, (3, 0, 5))],
    ),
    same("ravel", call(CUBE)),
    Record("flatten", gk.flatten, lambda x, start: x.reshape(*x.shape[:start], -1), [call(CUBE, 1), call(CUBE, 0)]),
    same("expand_dims", call(MATRIX, (0, -1)), bad=[(call(MATRIX, 3), IndexError, "axis 3 is out of range")]),
    same("squeeze", call(uniform(1, 2, 1)), call(uniform(1, 2, 1), -1), bad=[(call(MATRIX, 0), ValueError, "size 1")]),
    same("permute_dims", call(CUBE, (1, -1, 0)), bad=[(call(CUBE, (1, 0)), ValueError, "each of the 3 axes")]),
    same("transpose", call(CUBE), bad=[(call(CUBE, 0, 1), TypeError, "swapaxes")]),
    same("swapaxes", call(CUBE, 0, 1)),
    same("matrix_transpose", call(CUBE), bad=[(call(VECTOR), ValueError, "needs a matrix")]),
    same("moveaxis", call(CUBE, (0, 1), (-1, 0)), bad=[(call(CUBE, (0, 1), 2), ValueError, "as many")]),
    same("flip", call(MATRIX), call(CUBE, 1), edges=[call(EMPTY)]),
    same("broadcast_to", call(uniform(2, 1), (2, 2, 3)), bad=[(call(MATRIX, (1, 3)), ValueError, "cannot stretch")]),
    same("broadcast_arrays", call(uniform(2, 1), uniform(3))),
    same("atleast_1d", call(uniform())),
    same("atleast_2d", call(VECTOR)),
    same("diagonal", call(MATRIX, 1), call(CUBE, -1, 1, 2), edges=[call(MATRIX, 5), call(EMPTY)]),
    same("diag", call(uniform(2), -1), call(uniform(2), 1), call(MATRIX), bad=[(call(CUBE), ValueError, "a vector")]),
    same("tril", call(CUBE, -1), bad=[(call(VECTOR), ValueError, "needs a matrix")], edges=[call(MASK)]),
    same("triu", call(MATRIX, 1)),
    same("meshgrid", call(uniform(2), uniform(3)), call(uniform(2), uniform(3), uniform(1), indexing="ij")),
    same("copy", call(MATRIX)),
    joining(
        "concat",
        call(MATRIX, uniform(2, 1), axis=-1),
        call(MATRIX, VECTOR, axis=None),
        bad=[(call(MATRIX, uniform(2, 2)), ValueError, "must agree"), (call(), ValueError, "no tensors")],
        edges=[call(EMPTY, MATRIX), call(MASK, MATRIX)],
    ),
    joining("stack", call(MATRIX, MATRIX + 1, axis=1), bad=[(call(MATRIX, VECTOR), ValueError, "must agree")]),
    joining("hstack", call(VECTOR, uniform()), call(MATRIX, MATRIX)),
    joining("vstack", call(uniform(3), MATRIX)),
    joining("column_stack", call(uniform(2), MATRIX)),
    same("append", call(MATRIX, VECTOR), call(MATRIX, uniform(1, 3), 0)),
    same("unstack", call(MATRIX, axis=1)),
    same("split", call(VECTOR, 2), call(MATRIX, [1, 5], 1), bad=[(call(VECTOR, 3), ValueError, "array_split")]),
    same("array_split", call(VECTOR, 3), bad=[(call(VECTOR, 0), ValueError, "at least 1")]),
    same("tile", call(MATRIX, 2), call(uniform(2), (2, 1, 2)), edges=[call(MATRIX, (0, 2))]),
    same(
        "repeat",
        call(MATRIX, 2),
        call(MATRIX, [2, 0, 1], axis=1),
        bad=[(call(MATRIX, [1, 2], axis=1), ValueError, "one for each"), (call(MATRIX, -1), ValueError, "negative")],
    ),
    same("roll", call(MATRIX, 4), call(CUBE, (1, -1), (0, 1)), call(VECTOR, np.array(-5)), edges=[call(EMPTY, 1, 0)]),
    same(
        "pad",
        call(MATRIX, ((1, 0), (0, 2))),
        call(MATRIX, 1, constant_values=((1, 2), (3, 4))),
        *[call(MATRIX, ((1, 0), (2, 5)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")],
        bad=[
            (call(MATRIX, -1), ValueError, "negative"),
            (call(MATRIX, (1, 2, 3)), ValueError, "pair"),
            (call(MATRIX, 1, "mean"), ValueError, "use one of"),
            (call(EMPTY, 1, "edge"), ValueError, "is empty"),
        ],
        edges=[
            call(EMPTY, 1, constant_values=7),
            call(uniform(1), 2, "reflect"),
            *[call(MATRIX, ((0, 1), (2, 2)), mode) for mode in ("reflect", "symmetric", "wrap")],
        ],
    ),
    same(
        "take",
        call(MATRIX, POSITIONS),
        call(CUBE, POSITIONS.reshape(2, 2), axis=1),
        bad=[
            (call(MATRIX, np.array([6])), IndexError, "6 is out of range"),
            (call(MATRIX, VECTOR), TypeError, "astype"),
        ],
    ),
    same(
        "take_along_axis",
        call(MATRIX, POSITIONS.reshape(2, 2), axis=1),
        call(MATRIX, np.array([[1], [0], [1]]), axis=0),
        bad=[(call(MATRIX, POSITIONS), ValueError, "as many axes")],
    ),
    same("nonzero", call(MASK), bad=[(call(uniform()), ValueError, "rank 0")], traceable=False),
    same("argwhere", call(MASK), traceable=False),
    Record(
        "indexing",
        lambda x, *index: x[index],
        lambda x, *index: x[index],
        [
            call(CUBE, 1, None, slice(None, None, -2)),
            call(CUBE, ..., -1),
            call(CUBE, slice(None), POSITIONS),
            call(CUBE, np.array([[1], [0]]), slice(1, None), np.array([0, 1, 1])),
            call(CUBE, 0, slice(None), np.array([1, 0])),
            call(MATRIX, np.array(1)),
        ],
        [
            Bad(call(MATRIX, 2), IndexError, "index 2 is out of range for axis 0"),
            Bad(call(MATRIX, 0, POSITIONS + 1), IndexError, "index 3 is out of range"),
            Bad(call(MATRIX, 0, 0, 0), IndexError, "3 indices"),
            Bad(call(MATRIX, ..., ...), IndexError, "more than one ellipsis"),
            Bad(call(MATRIX, VECTOR), IndexError, "astype"),
            Bad(call(MATRIX, 0.5), IndexError, "got 0.5"),
            Bad(call(MATRIX, MASK.T), IndexError, "does not match"),
            Bad(call(MATRIX, slice(None, None, 0)), ValueError, "step"),
        ],
    ),
    Record("masking", lambda x, mask: x[mask], lambda x, mask: x[mask], [call(CUBE, MASK)], traceable=False),
    Record("assignment", written, written, WRITES, BAD_WRITES),
    Record("at.set", lambda x, value, *index: x.at[index].set(value), written, WRITES[:3], BAD_WRITES),
    Record("at.add", lambda x, value, *index: x.at[index].add(value), accumulated, WRITES, BAD_WRITES),
    same(
        "zeros", call((2, 3), np.int8), bad=[(call(2, 3), TypeError, "as a tuple"), (call(-1), ValueError, "negative")]
    ),
    same("ones", call((), np.float64), bad=[(call(2, device="tpu"), ValueError, "'cpu'")]),
    same("zeros_like", call(MATRIX)),
    same("ones_like", call(MASK)),
    same("full", call((2, 2), uniform(2)), call(2, 7), bad=[(call(2, 300, np.int8), OverflowError, "does not fit")]),
    same("full_like", call(MATRIX, uniform()), call(POSITIONS, 2.7)),
    same(
        "arange",
        call(4),
        call(7, -3, -4, np.int16),
        call(0.5, 2, 0.4, np.float64),
        call(3, 1),
        bad=[(call(0, 1, 0), ValueError, "step"), (call(np.inf), ValueError, "finite")],
    ),
    same("linspace", call(uniform(), uniform(2), 4), call(0, 1, 3, False, dtype=np.float64), call(uniform(), 2, 1)),
    same("logspace", call(uniform(), 2, 3)),
    same("eye", call(2, 3, 1, np.float64), call(0, dtype=bool)),
    same("identity", call(2, np.int32)),
    same("fromfunction", call(lambda i, j: i * 10 + j, (2, 3), dtype=np.int64)),
]
