"""Part of a graph as a module."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from gradkiln.core.dim import Dim, bind, size_name
from gradkiln.core.dtypes import DType, int32
from gradkiln.core.node import Node, RunTimeValue, describe_type
from gradkiln.core.shapes import Shape
from gradkiln.graph import marks
from gradkiln.graph.naming import attach
from gradkiln.graph.plan import Plan
from gradkiln.graph.sizes import check_kind, fed_array
from gradkiln.nn.module import Module
from gradkiln.staging.function import jit
from gradkiln.tensors import tree
from gradkiln.tensors.operands import adopted, eagerly, node_of
from gradkiln.tensors.tensor import Tensor, wrap

if TYPE_CHECKING:
    from gradkiln.graph.graph import Graph


class Input(NamedTuple):
    """One argument of a model that was read from a file. A size that is left open is a `Dim`."""

    name: str
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.name}: {describe_type(self.shape, self.dtype)}"


def example_inputs(inputs: Sequence[Input], sizes: Mapping[str, int]) -> tuple[np.ndarray, ...]:
    names = sorted({name for each in inputs for size in each.shape if (name := size_name(size))})
    if unknown := sizes.keys() - set(names):
        raise ValueError(f"example_inputs: there is no size named {min(unknown)!r}; the open sizes are {names}")
    bound = dict.fromkeys(names, 1) | dict(sizes)
    return tuple(np.zeros(bind(each.shape, bound), each.dtype) for each in inputs)


class _Wiring:
    """What a `Function` computes. Nothing in it changes, so copies of the module share it."""

    def __init__(self, graph: Graph, feeds: list[Node], outputs: Any, actions: Sequence[Node]) -> None:
        leaves, self.structure = tree.flatten(outputs)
        self.leaves = [graph.node(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.graph, self.feeds, self.actions = graph.clone(share_weights=True), feeds, list(actions)
        self.roots = self.actions + [leaf for leaf in self.leaves if isinstance(leaf, Node)]
        self.plan = Plan("Function", self.graph, self.roots, feeds)
        if self.plan.missing:
            name = self.plan.missing[0].params["name"]
            raise ValueError(f"Function: the outputs need the placeholder {name!r}; add it to the inputs")
        self.paths: list[tuple[str, ...]] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> _Wiring:
        return self

    def __reduce__(self) -> NoReturn:
        self.graph.__reduce__()


class Function(Module):
    """A graph called like a function, compiled. Its variables are the module's parameters and buffers.

    `Graph.function` and `gk.load_graph` make one. Arguments are matched to `inputs` by position or by name.
    """

    def __init__(
        self, graph: Graph, inputs: Sequence[str | Tensor], outputs: Any, actions: Sequence[Node] = ()
    ) -> None:
        super().__init__()
        feeds = [graph.fed_node(key) for key in ([inputs] if isinstance(inputs, str | Tensor) else inputs)]
        if not all(map(marks.is_feed, feeds)) or len(set(feeds)) < len(feeds):
            raise TypeError("Function: the inputs must be placeholders, each given once")
        with eagerly():
            self._wiring = _Wiring(graph, feeds, outputs, actions)
            self._compiled = jit(_evaluate)
            for name, variable in zip(graph.variable_names(), graph.variables):
                self._wiring.paths.append(attach(self, name, variable))

    def _variable(self, position: int) -> Tensor:
        return functools.reduce(getattr, self._wiring.paths[position], self)  # type: ignore[return-value]

    @property
    def graph(self) -> Graph:
        """The graph, over this module's tensors."""
        return self._wiring.graph.with_variables([self._variable(index) for index in range(len(self._wiring.paths))])

    @property
    def inputs(self) -> list[Input]:
        """The name, shape and type of each argument."""
        return [Input(node.params["name"], *node.type) for node in self._wiring.feeds]

    def example_inputs(self, **sizes: int) -> tuple[np.ndarray, ...]:
        """Zeros for each argument. A named size is 1 unless it is given."""
        return example_inputs(self.inputs, sizes)

    @property
    def outputs(self) -> Any:
        """The results as tensors of the graph, nested as a call returns them."""
        wiring = self._wiring
        return wiring.structure.unflatten(
            wiring.graph.adopt(leaf) if isinstance(leaf, Node) else leaf for leaf in wiring.leaves
        )

    def forward(self, /, *arguments: Any, **keywords: Any) -> Any:
        feeds = self._wiring.feeds
        if len(arguments) + len(keywords) < len(feeds) or any(isinstance(own, dict) for own in arguments):
            arguments = self._flattened(arguments)  # The function that was saved took nested arguments.
        rest = [node.params["name"] for node in feeds[len(arguments) :]]
        if len(arguments) > len(feeds) or keywords.keys() != set(rest):
            raise TypeError(
                f"Function: got {len(arguments)} argument(s) and the keywords {list(keywords)}; "
                f"it takes ({', '.join(map(str, self.inputs))})"
            )
        values = [*arguments, *map(keywords.get, rest)]
        return self._compiled(self, *map(_argument, feeds, values))

    def _flattened(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """A dict's entries come in sorted order, so under other keys they would reach the wrong inputs."""
        leaves, structure = tree.flatten(arguments)
        for (_, *path), own in zip(structure.paths(), self.inputs):
            ending = "_".join(map(str, ["", *path])).rstrip("_")
            if any(isinstance(key, str) for key in path) and not f"_{own.name}".rstrip("_").endswith(ending):
                raise TypeError(
                    f"Function: got the entry {path} in the place of {own.name!r}; use the keys that it was saved "
                    f"with, or pass ({', '.join(map(str, self.inputs))}) by name"
                )
        return tuple(leaves)

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.inputs))


def _argument(feed: Node, value: Any) -> Any:
    holds_any_size = feed.dtype.itemsize >= int32.itemsize
    if isinstance(value, Tensor | RunTimeValue) or (isinstance(value, Dim) and holds_any_size):
        return value
    return fed_array("Function", feed, value) if (guest := adopted(value)) is None else guest


def _evaluate(function: Function, *values: Any) -> Any:
    wiring = function._wiring
    feeds = {}
    for node, value in zip(wiring.feeds, values):
        check_kind("Function", node, node_of("Function", value).dtype)
        feeds[node] = node_of("Function", value, node.dtype)
    results = iter(wiring.plan.replay(feeds, function._variable)[len(wiring.actions) :])
    return wiring.structure.unflatten(wrap(next(results)) if isinstance(leaf, Node) else leaf for leaf in wiring.leaves)
