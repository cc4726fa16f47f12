"""The functions that add to a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gradkiln.core import derivatives
from gradkiln.core.basics import broadcast_to, or_zeros, where
from gradkiln.core.context import context
from gradkiln.core.dim import Dim
from gradkiln.core.dtypes import as_stored_dtype, bool_, is_float
from gradkiln.core.node import IDENTITY, Node, apply_symbolic, describe_type, scalar
from gradkiln.core.shapes import as_shape
from gradkiln.graph import marks
from gradkiln.graph.graph import Graph, Label
from gradkiln.graph.sizes import check_kind, named_size
from gradkiln.nn.module import Module
from gradkiln.tensors import tree
from gradkiln.tensors.operands import Parameter, eagerly, node_of, promoted, stored_node
from gradkiln.tensors.tensor import Tensor, read, wrap


@contextmanager
def _inside(function: str, *hints: Any) -> Iterator[Graph]:
    """The open graph, or else the one that the tensors in `hints` belong to, opened for the while."""
    scope = context.scope
    if isinstance(scope, Graph):
        yield scope
        return
    if scope is not None:
        raise RuntimeError(f"graph.{function}: this cannot be used inside {scope.name}; call it in the graph's block")
    homes = [leaf._scope for leaf in tree.flatten(hints)[0] if isinstance(leaf, Tensor)]
    home = next((home for home in homes if isinstance(home, Graph)), None)
    if home is None:
        raise RuntimeError(f"graph.{function}: no graph is open; call it inside `with graph.Graph():`")
    with home:
        yield home


def placeholder(name: str, shape: Any = (), dtype: Any = float) -> Tensor:
    """An input that each run feeds. A size may be a name, which stands for one number throughout a run.

    None is the name `batch` on the first axis, and `size1`, `size2`... on the others.
    """
    with _inside("placeholder") as graph:
        sizes = [
            named_size("placeholder", size, f"size{axis}" if axis else "batch")
            for axis, size in enumerate(shape if isinstance(shape, tuple | list) else [shape])
        ]
        node = marks.feed(name, as_shape("placeholder", sizes), as_stored_dtype("placeholder", dtype))
        graph.set_name("placeholder", name, node)
        tensor = wrap(node)
        graph.leaves[node], graph.declared[tensor] = None, node
        return tensor


def _fixed_value(function: str, graph: Graph, value: Any, dtype: Any) -> Node:
    node = stored_node(function, value, None if dtype is None else as_stored_dtype(function, dtype))
    return graph.settle(function, node, "give fixed or random numbers")


def variable(name: str, initial: Any, dtype: Any = None, *, trainable: bool | None = None) -> Tensor:
    """A tensor that keeps its value from run to run. Floats are trainable unless told otherwise.

    `initial` is computed at once, also if it is random. Each session starts from the value that the result has.
    """
    with _inside("variable") as graph:
        if not isinstance(name, str) or name in graph:
            graph.set_name("variable", name, scalar(0, bool_))  # Raises, before anything is added.
        node = _fixed_value("variable", graph, initial, dtype)
        with eagerly():
            tensor = Parameter(wrap(node)) if (is_float(node.dtype) if trainable is None else trainable) else wrap(node)
        graph.set_name("variable", name, graph.node(tensor))
        return tensor


def constant(value: Any, dtype: Any = None, *, name: str | None = None) -> Tensor:
    """A fixed value as a node of its own, which is counted and can be differentiated by. Plain arrays serve too."""
    with _inside("constant") as graph:
        node = apply_symbolic(IDENTITY, (_fixed_value("constant", graph, value, dtype),))
        if name is not None:
            graph.set_name("constant", name, node)
        graph.constant_nodes.append(node)
        return wrap(node)


def name(value: Any, name: str) -> Any:
    """Give a tensor a name to look it up, feed and fetch it by, and return it.

    A module's parameters and buffers get names such as `name.weight`.
    """
    with _inside("name", value) as graph:
        if not isinstance(value, Module):
            graph.set_name("name", name, graph.node(value))
        else:
            for key, tensor in (*value.named_parameters(name), *value.named_buffers(name)):
                graph.set_name("name", key, graph.node(tensor))
        return value


def label(tensor: Tensor, *labels: Label) -> Tensor:
    """Attach strings or integers by which `Graph.find` finds this tensor, and return it."""
    if not all(type(each) in (str, int) for each in labels):
        raise TypeError(f"label: got {labels!r:.80}; use strings or integers")
    with _inside("label", tensor) as graph:
        graph.labels += [(each, graph.node(tensor)) for each in labels]
        return tensor


def _variable_position(function: str, graph: Graph, tensor: Any) -> int:
    node = graph.node(tensor)
    if not marks.is_read(node):
        raise TypeError(
            f"{function}: got a placeholder, constant or computed tensor; pass what graph.variable made, or a tensor "
            "from before the `with` block"
        )
    return node.params["variable"]


def assign(variable: Tensor | str, value: Any) -> Tensor:
    """A node with the value of `value`. A run that evaluates it stores that in `variable` when it ends."""
    with _inside("assign", value) as graph:
        position = _variable_position("assign", graph, variable)
        start, node = graph.starts[position], node_of("assign", value)
        check_kind("assign", start, node.dtype, "the value")
        if node.shape not in (start.shape, ()):
            raise ValueError(f"assign: got shape {node.shape} for a variable of shape {start.shape}; make them agree")
        node = broadcast_to(node_of("assign", value, start.dtype), start.shape)
        return wrap(apply_symbolic(marks.ASSIGN, (node,), {"variable": position}))


def _after(firsts: list[Node], value: Node) -> Node:
    for first in reversed(firsts):
        value = marks.after(first, value)
    return value


def after(dependencies: Any, value: Any) -> Tensor:
    """`value`, in a node that has the tensors in `dependencies` evaluated first, in order."""
    with _inside("after", dependencies, value):
        firsts = [node_of("after", leaf) for leaf in tree.flatten(dependencies)[0]]
        return wrap(_after(firsts, node_of("after", value)))


def group(*operations: Any) -> Tensor:
    """One node, with the value True, that evaluates them all. Fetching it copies none of their values out."""
    with _inside("group", operations):
        return after(operations, True)


def operation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make each call of `function` one operation: its prints, checks and in-place changes belong to its result.

    They happen when the result is needed, after the operands, and not otherwise. Inside, `.backward()` and
    optimisers work, with gradients that start as None. A function that returns nothing gives a node like `group`'s.
    """

    @functools.wraps(function, updated=())
    def build(*arguments: Any, **keywords: Any) -> Any:
        with _inside("operation", arguments, keywords) as graph:
            leaves = tree.flatten((arguments, keywords), lambda leaf: isinstance(leaf, Module))[0]
            operands = [read(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
            start, outer = len(graph.effects), graph.gradients
            graph.gradients = {} if outer is None else outer
            try:
                result = function(*arguments, **keywords)
            finally:
                effects, graph.effects[start:], graph.gradients = graph.effects[start:], [], outer
            return tree.map_leaves(
                lambda leaf: wrap(_after(operands + effects, node_of("operation: the function's result", leaf))),
                result if tree.flatten(result)[0] else True,
            )

    return build


def gradients(y: Any, xs: Any, seeds: Any = None) -> Any:
    """The derivatives of `y` by each of `xs`, nested like `xs`, as ordinary nodes. They are zero where none reaches.

    An x may be a placeholder, variable, constant or intermediate tensor. Several `y`, and the elements of each,
    are summed, weighted by `seeds` if given.
    """
    with _inside("gradients", y, xs) as graph:
        results, layout = tree.flatten(y)
        outputs = [graph.node(leaf) if isinstance(leaf, str) else node_of("gradients", leaf) for leaf in results]
        weights = [1] * len(outputs) if seeds is None else layout.flatten_up_to(seeds)
        leaves, structure = tree.flatten(list(xs) if isinstance(xs, Iterator) else xs)
        wanted = [graph.node(leaf) for leaf in leaves]
        for node in outputs + wanted:
            if not is_float(node.dtype):
                raise TypeError(f"gradients: a tensor of type {node.dtype} has no derivative; use a float type")
        if any(node.value is not None for node in wanted):
            raise TypeError(
                "gradients: an x is a plain value, which is folded into what is computed from it; make it with "
                "graph.constant or graph.variable"
            )
        # A variable that is changed in place is read more than once.
        reads = [
            leaf for leaf in graph.leaves if marks.is_read(leaf) and leaf is not graph.starts[leaf.params["variable"]]
        ]
        cotangents = [
            broadcast_to(node_of("gradients", weight, node.dtype), node.shape) for weight, node in zip(weights, outputs)
        ]
        sources = wanted + reads
        found = dict(zip(sources, derivatives.vjp(outputs, cotangents, sources)))
        for later in reads:
            first, part = graph.starts[later.params["variable"]], found[later]
            if part is not None and first in found:
                found[first] = part if found[first] is None else part + found[first]
        return structure.unflatten(wrap(or_zeros(found[node], *node.type)) for node in wanted)


def switch(selector: Tensor | str, *cases: Any) -> Tensor:
    """The case that an integer or bool variable picks. Set it between runs, as in `session["mode"] = 1`.

    The other cases are not evaluated and need no feeds.
    """
    with _inside("switch", cases) as graph:
        start = graph.starts[_variable_position("switch", graph, selector)]
        if start.shape or is_float(start.dtype) or len(cases) < 2:
            raise TypeError(
                f"switch: got a selector of {describe_type(*start.type)} and {len(cases)} case(s); "
                "pass a variable that holds one integer or bool, and two cases or more"
            )
        nodes = promoted("switch", *cases)
        if any(node.shape != nodes[0].shape for node in nodes):
            raise ValueError(f"switch: got cases of shapes {[node.shape for node in nodes]}; give them one shape")
        result = nodes[-1]
        for case in reversed(range(len(nodes) - 1)):
            chosen = apply_symbolic(marks.CASE, (start,), {"case": case, "count": len(nodes)})
            result = where(chosen, nodes[case], result)
        return wrap(result)


def state(initial: Any, shape: Any = None) -> Tensor:
    """What one step of a recurrent graph takes from the step before: at first `initial`, broadcast to `shape`."""
    with _inside("state", initial):
        node = node_of("state", initial)
        node = node if shape is None else broadcast_to(node, as_shape("state", shape))
        return wrap(apply_symbolic(marks.STATE, (node,)))


def recur(state: Tensor, value: Any) -> Tensor:
    """Make `value` what `state` is on the next step, and return it."""
    with _inside("recur", state) as graph:
        before, node = graph.node(state), node_of("recur", value)
        if before.primitive is not marks.STATE or before in graph.links:
            raise TypeError("recur: the first argument must come from graph.state, and be given to recur once")
        if before.type != node.type:
            raise ValueError(
                f"recur: the state is {describe_type(*before.type)} but its next value {describe_type(*node.type)}; "
                "give graph.state that shape and type"
            )
        graph.links[before] = node
        return wrap(node)


def over_time(value: Any) -> Tensor:
    """The values at all steps along a new first axis, to be pooled: `over_time(h)[-1]`, `over_time(cost).mean()`.

    `Graph.unroll` takes one length for each call of this. Until then there is one step.
    """
    with _inside("over_time", value) as graph:
        steps = Dim(f"steps{len(graph.pools)}")
        graph.pools.append(apply_symbolic(marks.OVER_TIME, (node_of("over_time", value),), {"steps": steps}))
        return wrap(graph.pools[-1])
