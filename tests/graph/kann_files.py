"""KANN files made from scratch, so that tests need no outside data."""

import struct

import numpy as np


def leaf(shape, flag=0, roles=0, order="<"):
    return struct.pack(f"{order}iIBiB{len(shape)}i", 0, roles, flag, 0, len(shape), *shape)


def node(operator, operands, params=(), roles=0, flag=0, state=-1, order="<"):
    layout = f"{order}iIBiH{len(operands)}iii{len(params)}i"
    return struct.pack(layout, 0, roles, flag, len(operands), operator, *operands, state, 4 * len(params), *params)


def packed(records, values=(), order="<"):
    return (
        b"KAN\x01"
        + struct.pack(f"{order}i", len(records))
        + b"".join(records)
        + np.array(values, f"{order}f4").tobytes()
    )


def every_operator():
    """A recurrent model that uses each operator at least once."""
    records = [leaf((1, 2, 4, 4), roles=1), leaf((2, 2, 3, 3), flag=1), leaf((2, 2, 2), flag=1), leaf((4, 4), flag=1)]
    records += [leaf((1, 2), flag=1), leaf((1, 4), flag=2), leaf((), flag=2), leaf((1, 4), roles=4)]
    kernel, line, dense, queries, state, rate, truth = range(1, 8)

    def add(operator, others=(), params=(), **fields):
        records.append(node(operator, (len(records) - 1, *others), params, **fields))
        return len(records) - 1

    records.append(node(16, (0, kernel), (3, 1, 1, 1) * 2))
    add(17, (), (2, 2, 0, 0) * 2)
    add(30, (), (0, 2, -1))
    add(18, (line,), (2, 1, 0, 1))
    add(19, (), (3, 1, 1, 1))
    add(28, (), (2, 2, 0, 0))
    flat = add(30, (), (-1, 4))
    add(38, (queries,), (2,))
    add(31, (flat,), (1,))
    add(20, (), (1, 1, 5))
    add(36, (), (-1,))
    for operator, others in [
        (3, [dense]),
        (9, [dense]),
        (1, [state]),
        (2, [flat]),
        (23, [flat]),
        (10, [flat]),
        (21, [flat]),
    ]:
        add(operator, others)
    for operator in (5, 6, 27, 33, 11, 8, 34, 37, 32):
        add(operator)
    hidden = add(7, state=state)
    add(15, (rate,), [0] * 8, flag=0x10)
    add(12, (hidden,), (0,))
    add(24, (), [0] * 8)
    output = add(14, roles=2)
    records += [node(loss, (output, truth)) for loss in (4, 13, 22, 29)]
    add(35, range(len(records) - 4, len(records) - 1))
    add(30, (), (2, 2))
    add(25, (), (0,))
    add(26, (), (0,))
    add(10, flag=4, roles=8)
    return packed(records, np.linspace(0.1, 0.5, 36 + 8 + 16 + 2 + 4 + 1))
