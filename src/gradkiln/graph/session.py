"""Running graphs. Each kind of run is one compiled function over the session's own tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from gradkiln.core.context import context
from gradkiln.core.dim import Dim
from gradkiln.core.node import Node, constant, stop_gradient
from gradkiln.graph.graph import Graph, get_flat, set_flat
from gradkiln.graph.marks import is_read
from gradkiln.graph.plan import Plan
from gradkiln.graph.sizes import fed_array
from gradkiln.staging.function import Compiled, jit
from gradkiln.tensors import tree
from gradkiln.tensors.operands import eagerly, stored_node
from gradkiln.tensors.tensor import Tensor, read, read_in, wrap
from gradkiln.tensors.writing import assign

_KEPT_RUNS = 256

_Run = tuple[dict[Tensor, int], Compiled[..., list[Tensor]]]
"""The settings of switches, and the function that was made for them. That has the versions for shapes."""


class Session:
    """Evaluates graphs, with its own value for each variable: what that had when the session first met its graph.

    `graph` is where names are looked up. By default it is the open one, or else the first that is run.
    """

    def __init__(self, graph: Graph | None = None) -> None:
        if not isinstance(graph, Graph | None):
            raise TypeError(f"Session: got {type(graph).__name__}; pass a graph.Graph, or nothing")
        self.graph = context.scope if graph is None and isinstance(context.scope, Graph) else graph
        self._values: dict[Tensor, Tensor] = {}
        self._runs: dict[Any, list[_Run]] = {}  # By fetches and feeds.
        self._forgotten_compilations = 0
        self._no_graph = Graph()
        if self.graph is not None:
            self._meet(self.graph)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for key in list(self._runs):
            self._forget(key)

    @property
    def compile_count(self) -> int:
        """How many times the compiler has run."""
        kept = sum(function.compile_count for runs in self._runs.values() for _, function in runs)
        return self._forgotten_compilations + kept

    def _forget(self, key: Any) -> None:
        self._forgotten_compilations += sum(function.compile_count for _, function in self._runs.pop(key))

    def _own(self, variable: Tensor) -> Tensor:
        if variable not in self._values:
            with eagerly():
                self._values[variable] = copy.copy(wrap(stop_gradient(read(variable))))
        return self._values[variable]

    def _meet(self, graph: Graph) -> list[Tensor]:
        return [self._own(variable) for variable in graph.variables]

    def _graph_of(self, keys: list[Any]) -> Graph:
        own = self.graph
        for key in keys:
            home = getattr(key, "_scope", None)
            if home is not own and isinstance(home, Graph):
                if own is None:
                    self.graph = home
                elif read_in(None, key).serial < own.origins.get(home, 0):  # The clone has this node too.
                    continue
                return home
        return own or self._no_graph

    def run(self, fetches: Any, feeds: Mapping[Any, Any] | None = None) -> Any:
        """The values of `fetches`, a nest of tensors or names, given `feeds` by placeholder or name.

        Only what they need is evaluated. Variables change when the run ends, and not at all if it fails.
        """
        if context.scope is not None:
            if not isinstance(context.scope, Graph):
                raise RuntimeError(f"Session.run: called inside {context.scope.name}; use Graph.function there")
            with eagerly():
                results, structure = tree.flatten(self.run(fetches, feeds))
            # As tensors of the open block they keep their values there; older ones would be its variables.
            return structure.unflatten(wrap(read_in(None, result)) for result in results)
        if feeds is None:
            feeds = {}
        elif type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise TypeError(f"Session.run: got {type(feeds).__name__} as the feeds; pass a dict, as in {{x: array}}")
        wanted, structure = tree.flatten(fetches)
        graph = self._graph_of([*wanted, *feeds])
        if graph is self._no_graph and any(isinstance(key, str) for key in [*wanted, *feeds]):
            raise ValueError("Session.run: names need a graph to look them up in; make the session with Session(graph)")
        outputs = [key if isinstance(key, Dim) else graph.node(key) for key in wanted]
        fed = [graph.fed_node(key) for key in feeds]
        arrays = [fed_array("Session.run", node, value) for node, value in zip(fed, feeds.values())]
        key = (graph, len(graph.effects), len(outputs), *outputs, *fed)
        for switches, function in self._runs.get(key, ()):
            if not switches or all(int(own) == setting for own, setting in switches.items()):
                return structure.unflatten(function(*arrays))
        switches, function = self._prepare(graph, outputs, fed)
        function.graph(*arrays)  # A run that cannot be built is not kept.
        if len(self._runs) >= _KEPT_RUNS:
            self._forget(next(iter(self._runs)))
        self._runs.setdefault(key, []).append((switches, function))
        return structure.unflatten(function(*arrays))

    def _prepare(self, graph: Graph, outputs: list[Any], fed: list[Node]) -> _Run:
        if any(is_read(node) or node.value is not None for node in fed):
            raise TypeError(
                "Session.run: a variable or plain value cannot be fed; set a variable by session[v] = value"
            )
        if len(set(fed)) < len(fed):
            raise ValueError("Session.run: a placeholder is fed twice, by name and as a tensor; keep one")
        variables = self._meet(graph)
        switches: dict[Tensor, int] = {}
        nodes = [stored_node("Session.run", output) if isinstance(output, Dim) else output for output in outputs]
        plan = Plan(
            "Session.run",
            graph,
            nodes,
            fed,
            switch=lambda position: switches.setdefault(variables[position], int(variables[position])),
        )

        def run(*feeds: Any) -> list[Tensor]:
            values = {node: stored_node("Session.run", feed) for node, feed in zip(fed, feeds)}
            return list(map(wrap, plan.replay(values, variables.__getitem__)))

        run.__name__ = "Session.run"  # For warnings.
        return switches, jit(run)

    def _variable(self, key: str | Tensor) -> tuple[Node, Tensor]:
        graph = self.graph or self._no_graph
        if isinstance(key, Tensor) and graph.position_of(key) is None:
            graph = self._no_graph  # Another graph's variable must not become one of this graph's.
        node = graph.node(key)
        if not is_read(node):
            raise TypeError("Session: only variables keep a value; evaluate any other tensor with run")
        return node, self._own(graph.variables[node.params["variable"]])

    def __getitem__(self, variable: str | Tensor) -> Tensor:
        """This session's value of a variable."""
        with eagerly():
            node = read(self._variable(variable)[1])
        return wrap(node)

    def __setitem__(self, variable: str | Tensor, value: Any) -> None:
        with eagerly():
            node, own = self._variable(variable)
            array = fed_array("Session", node, value, "the value")
            if array.shape != node.shape:
                raise ValueError(f"Session: got shape {array.shape} for a variable of shape {node.shape}")
            assign(own, constant(array.copy()))

    def _parameters(self, function: str) -> list[Tensor]:
        if self.graph is None:
            raise RuntimeError(f"{function}: this session has no graph yet; make it with Session(graph)")
        return [self._own(variable) for variable in self.graph.parameters]

    def get_flat(self) -> np.ndarray:
        """All parameters end to end, in the order of `Graph.parameters`."""
        return get_flat(self._parameters("get_flat"))

    def set_flat(self, vector: Any) -> None:
        """The reverse of `get_flat`."""
        set_flat(self._parameters("set_flat"), vector)

    def commit(self) -> None:
        """Copy this session's values to the variables themselves, so that modules and later sessions have them."""
        with eagerly():
            for variable, own in self._values.items():
                assign(variable, read(own))
