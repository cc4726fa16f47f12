"""Derivatives of the solution of an equation by the implicit function theorem, however it was solved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradkiln.core.basics import or_zeros, zeros
from gradkiln.core.body import Body, trace_body
from gradkiln.core.dtypes import complex128, float64, is_differentiable
from gradkiln.core.node import Node, apply_many, describe_type
from gradkiln.core.node import stop_gradient as stop_node
from gradkiln.primitives.control.body_rules import drop_absent, jvp_body, pick, present, spread, vjp_body
from gradkiln.primitives.control.custom import CUSTOM, Derivatives
from gradkiln.primitives.control.transposition import transpose_rule
from gradkiln.tensors import tree
from gradkiln.tensors.operands import is_weak, node_of
from gradkiln.tensors.tensor import Tensor, read
from gradkiln.transforms.closures import Converted, convert
from gradkiln.transforms.differentiation import stop_gradient
from gradkiln.transforms.tracing import rebuild

Function = Callable[..., Any]


class _Layout:
    """The nesting and types of the unknowns, which every function here takes and returns."""

    def __init__(self, name: str, role: str, value: Any) -> None:
        self.name, self.role = name, role
        leaves, self.structure = tree.flatten(value)
        types = [complex128 if isinstance(leaf, complex) else float64 if is_weak(leaf) else None for leaf in leaves]
        self.nodes = [node_of(name, leaf, dtype) for leaf, dtype in zip(leaves, types)]
        self.types = [node.type for node in self.nodes]
        if not self.nodes or not all(is_differentiable(node.dtype) for node in self.nodes):
            raise TypeError(f"{name}: {role} is {describe_type(tuple(self.types), None)}; pass floats")

    def nodes_of(self, source: str, value: Any) -> list[Node]:
        leaves, structure = tree.flatten(value)
        if structure != self.structure:
            raise TypeError(f"{self.name}: {source} gave {structure}; it must be {self.structure}, as {self.role} is")
        nodes = [node_of(self.name, leaf, dtype) for leaf, (_, dtype) in zip(leaves, self.types)]
        if [node.type for node in nodes] != self.types:
            shapes, expected = ([node.shape for node in own] for own in (nodes, self.nodes))
            raise ValueError(f"{self.name}: {source} gave the shapes {shapes}; it must give {self.role}'s, {expected}")
        return nodes

    def nested(self, nodes: Sequence[Node]) -> Any:
        return rebuild(self.structure, nodes)

    def converted(self, source: str, function: Function, has_aux: bool = False) -> Converted:
        def flat(*leaves: Tensor) -> Any:
            result, extra = _split(self.name, function(self.structure.unflatten(leaves)), has_aux)
            own = self.nested(self.nodes_of(source, result))
            return (own, extra) if has_aux else own

        return convert(self.name, flat, self.types)


def _split(name: str, returned: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise TypeError(f"{name}: with has_aux=True solve must return a pair, not {type(returned).__name__}")
    return returned if has_aux else (returned, None)


def _change(body: Body, constants: Sequence[Node], x: Sequence[Node], tangents: Derivatives) -> list[Node]:
    """The tangent of `body(*constants, *x)`."""
    return jvp_body(body, present(tangents), [True] * len(x))(*constants, *x, *drop_absent(tangents))


@dataclass(frozen=True, eq=False)
class _Root:
    """The rule of an operation that takes (constants of the equation, those of `inverse`, the root) to the root."""

    name: str
    equation: Body  # (its constants, x) -> residuals.
    inverse: Body  # (its constants, the equation's, x, r) -> the inverse of the Jacobian at x, times r.
    has_reverse = False

    def jvp(self, inputs: Sequence[Node], outputs: Sequence[Node], tangents: Derivatives) -> Derivatives:
        count = len(self.equation.inputs) - len(outputs)
        if not any(present(tangents[:count])):
            return [None] * len(outputs)
        change = _change(self.equation, inputs[:count], outputs, [*tangents[:count], *[None] * len(outputs)])
        own = inputs[count : -len(outputs)]
        return list(self.inverse(*own, *inputs[:count], *outputs, *[-part for part in change]))

    def vjp(
        self, inputs: Sequence[Node], outputs: Sequence[Node], cotangents: Derivatives, needed: list[bool]
    ) -> Derivatives:
        count = len(self.equation.inputs) - len(outputs)
        wanted = [flag and position < count for position, flag in enumerate(needed)]

        def push(tangents: list[Node]) -> Derivatives:
            return self.jvp(inputs, outputs, spread(tangents, wanted))

        return spread(transpose_rule(self.name, push, [node.type for node in pick(inputs, wanted)], cotangents), wanted)


def at_root(name: str, equation: Converted, solution: Any, tangent_solve: Function) -> Any:
    """`solution`, with the derivatives that it has as a root of `equation`."""
    layout = _Layout(name, "the solution", solution)
    count, size = len(equation.constants), len(layout.nodes)
    pure = equation.body.pure()

    def inverse(*leaves: Tensor) -> Any:
        def linear(tangent: Any) -> Any:
            tangents = [*[None] * count, *layout.nodes_of("tangent_solve", tangent)]
            constants, x = list(map(read, leaves[:count])), list(map(read, leaves[count:-size]))
            return layout.nested(_change(pure, constants, x, tangents))

        found = tangent_solve(linear, layout.structure.unflatten(leaves[-size:]))
        return layout.nested(layout.nodes_of("tangent_solve", found))

    solver = convert(name, inverse, [*equation.body.input_types, *layout.types])
    operands = [*equation.constants, *solver.constants, *map(stop_node, layout.nodes)]
    body = trace_body([node.type for node in operands], lambda *inputs: inputs[-size:])
    return layout.nested(apply_many(CUSTOM, operands, {"bodies": (body,), "rule": _Root(name, pure, solver.body)}))


def custom_root(
    f: Function, initial_guess: Any, solve: Function, tangent_solve: Function, has_aux: bool = False
) -> Any:
    """`solve(f, initial_guess)`, which finds x with f(x) = 0, with derivatives by whatever `f` closes over.

    `solve` is never differentiated. `tangent_solve(g, y)` gives the x with g(x) = y for a linear `g`: for a number that
    is `y / g(1.0)`, and for a vector `gk.linalg.solve(gk.jacobian(g)(y), y)`. With `has_aux`, `solve` and this function
    return (x, aux), and aux has no derivative.
    """
    layout = _Layout("custom_root", "initial_guess", initial_guess)
    equation = layout.converted("f", f)
    frozen = replace(equation, constants=list(map(stop_node, equation.constants)))

    def without_derivatives(x: Any) -> Any:
        return frozen(*tree.flatten(layout.nested(layout.nodes_of("solve", x)))[0])

    returned = solve(without_derivatives, stop_gradient(layout.nested(layout.nodes)))
    found, extra = _split("custom_root", returned, has_aux)
    x = at_root("custom_root", equation, layout.nested(layout.nodes_of("solve", found)), tangent_solve)
    if not has_aux:
        return x
    return x, tree.map_leaves(lambda leaf: stop_gradient(leaf) if isinstance(leaf, Tensor) else leaf, extra)


@dataclass(frozen=True, eq=False)
class _System:
    """The rule of an operation that takes (constants of the matrix, those of the solvers, b) to the solution."""

    name: str
    product: Body  # (its constants, x) -> A x.
    solver: Body  # The operation's operands -> x.
    transposed_solver: Body | None
    has_reverse = True

    def solve(self, constants: Sequence[Node], b: Sequence[Node], first: Body | None = None) -> list[Node]:
        return apply_many(CUSTOM, [*constants, *b], {"bodies": (first or self.solver,), "rule": self})

    def jvp(self, inputs: Sequence[Node], outputs: Sequence[Node], tangents: Derivatives) -> Derivatives:
        size = len(self.product.outputs)
        count = len(self.product.inputs) - size
        sides = [or_zeros(tangent, *node.type) for tangent, node in zip(tangents[-size:], outputs)]
        if any(present(tangents[:count])):
            change = _change(self.product, inputs[:count], outputs[:size], [*tangents[:count], *[None] * size])
            sides = [side - part for side, part in zip(sides, change)]
        return [*self.solve(inputs[:-size], sides), *[None] * (len(outputs) - size)]

    def vjp(
        self, inputs: Sequence[Node], outputs: Sequence[Node], cotangents: Derivatives, needed: list[bool]
    ) -> Derivatives:
        if self.transposed_solver is None:
            raise TypeError(
                f"{self.name}: reverse mode solves the transposed system; pass transpose_solve or symmetric"
            )
        size = len(self.product.outputs)
        count = len(self.product.inputs) - size
        transposed = replace(
            self, product=_transposed(self.product), solver=self.transposed_solver, transposed_solver=self.solver
        )
        seeds = [or_zeros(seed, *node.type) for seed, node in zip(cotangents[:size], outputs)]
        by_side = transposed.solve(inputs[:-size], seeds)
        pull = vjp_body(self.product, [True] * size, [*needed[:count], *[False] * size])
        by_matrix = pull(*inputs[:count], *outputs[:size], *[-part for part in by_side])
        return [*spread(by_matrix, needed[:count]), *[None] * (len(inputs) - count - size), *by_side]


def _transposed(product: Body) -> Body:
    size = len(product.outputs)
    pull = vjp_body(product, [True] * size, [False] * (len(product.inputs) - size) + [True] * size)
    origin = product.output_types
    return trace_body(
        product.input_types, lambda *inputs: pull(*inputs[:-size], *[zeros(*own) for own in origin], *inputs[-size:])
    )


def transpose_of(matvec: Function, like: Any) -> Function:
    """The transpose of a linear function whose argument and result are nested and shaped as `like` is."""
    layout = _Layout("transpose", "the vector", like)
    product = layout.converted("the function", matvec)
    transposed = replace(product, body=_transposed(product.body))
    return lambda x: transposed(*tree.flatten(x)[0])


def linear_solve(
    name: str,
    matvec: Function,
    b: Any,
    first: Function,
    again: Function,
    transposed: Function | None,
    symmetric: bool,
) -> tuple[Any, Any]:
    """`first(matvec, b)`, which gives (x, aux). Derivatives solve by `again` and `transposed`, which give only x."""
    layout = _Layout(name, "b", b)
    product = layout.converted("the matrix's product", matvec)

    def solver(solve: Function, body: Body, has_aux: bool = False) -> Converted:
        own = replace(product, body=body)

        def apply(x: Any) -> Any:
            return own(*tree.flatten(layout.nested(layout.nodes_of("solve", x)))[0])

        return layout.converted("solve", lambda side: solve(apply, side), has_aux)

    pure = product.body.pure()
    solvers = [solver(first, product.body, True), solver(again, pure)]
    if transposed is not None:
        solvers.append(solver(transposed, pure if symmetric else _transposed(pure)))
    shared = list(dict.fromkeys(node for own in solvers for node in own.constants))
    constants, count = [*product.constants, *map(stop_node, shared)], len(product.constants)

    def on_all_operands(own: Converted) -> Body:
        places = [count + shared.index(node) for node in own.constants]
        return trace_body(
            [node.type for node in constants + layout.nodes],
            lambda *inputs: own.body(*[inputs[place] for place in places], *inputs[len(constants) :]),
        )

    bodies = list(map(on_all_operands, solvers))
    system = _System(name, pure, bodies[1], bodies[2] if transposed else None)
    results, size = system.solve(constants, layout.nodes, bodies[0]), len(layout.nodes)
    x, extra = rebuild(solvers[0].structure, [*results[:size], *map(stop_node, results[size:])])
    return x, extra


def custom_linear_solve(
    matvec: Function,
    b: Any,
    solve: Function,
    transpose_solve: Function | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """`solve(matvec, b)`, which finds x with matvec(x) = b, with derivatives by `b` and by what `matvec` closes over.

    `matvec` must be linear. Each derivative is one more solve. Reverse mode needs `transpose_solve(vecmat, b)` for the
    transposed system, unless the matrix is `symmetric`. With `has_aux`, the solvers and this function return (x, aux),
    and aux has no derivative.
    """
    name = "custom_linear_solve"

    def alone(solver: Function) -> Function:
        return lambda *arguments: _split(name, solver(*arguments), has_aux)[0]

    def first(*arguments: Any) -> Any:
        return _split(name, solve(*arguments), has_aux)

    transposed = transpose_solve or (solve if symmetric else None)
    x, extra = linear_solve(name, matvec, b, first, alone(solve), transposed and alone(transposed), symmetric)
    return (x, extra) if has_aux else x
