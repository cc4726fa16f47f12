"""ONNX's standard interface to a runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from gradkiln.formats.onnx.graph import Graph, Reader
from gradkiln.formats.onnx.halves import follow_halves
from gradkiln.formats.onnx.module import OnnxModule
from gradkiln.formats.onnx.values import UnsupportedError
from gradkiln.functions import namespace as gk
from gradkiln.staging.function import jit
from gradkiln.tensors.autograd import no_grad


def _named(names: list[str], tensors: Any) -> tuple[Any, ...]:
    return base.namedtupledict("Outputs", names)(*[np.array(tensor) for tensor in tensors])


class Prepared(base.BackendRep):
    """A model that is ready to run."""

    def __init__(self, module: OnnxModule, compiled: bool) -> None:
        self.module = module
        self._call = jit(module) if compiled else module

    def run(self, inputs: Any) -> tuple[Any, ...]:  # type: ignore[override, unused-ignore]
        """The outputs, by position or by name, for one array, a list of arrays or a dictionary of them."""
        with no_grad():
            if isinstance(inputs, Mapping):
                result = self._call(**inputs)
            else:
                result = self._call(*inputs) if isinstance(inputs, list | tuple) else self._call(inputs)
        return _named([port.name for port in self.module.outputs], result if isinstance(result, tuple) else [result])


class Backend(base.Backend):
    """gradkiln as an `onnx.backend.base.Backend`, for ONNX's test runner and other tools that take one."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.split(":")[0] == "CPU"

    @classmethod
    def _check_device(cls, device: str) -> None:
        if not cls.supports_device(device):
            raise ValueError(f"onnx.Backend: got the device {device!r}; use 'CPU'")

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            OnnxModule(model)
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(  # type: ignore[override, unused-ignore]
        cls, model: onnx.ModelProto, device: str = "CPU", *, compiled: bool = False
    ) -> Prepared:
        """Check and load the model. With `compiled` it runs through `jit`."""
        cls._check_device(device)
        onnx.checker.check_model(model)
        return Prepared(OnnxModule(model), compiled)

    @classmethod
    def run_node(  # type: ignore[override, unused-ignore]
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        *,
        opset_version: int | None = None,
    ) -> tuple[Any, ...]:
        """Run one node on a list of arrays. The outputs' types follow from those, so `outputs_info` is not needed."""
        cls._check_device(device)
        reader = Reader("run_node", [helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())])
        graph = Graph(helper.make_graph([node], "node", [], []), reader, list(filter(None, node.output)))
        reader.finish()
        graph.inputs = list(filter(None, node.input))
        tensors = list(map(gk.asarray, inputs))
        halves = follow_halves(graph, {name: tensor.dtype for name, tensor in zip(graph.inputs, tensors)})
        results = zip(graph.call({}, True, *tensors), map(halves.get, graph.outputs))
        return _named(graph.outputs, [own if half is None else gk.astype(own, half) for own, half in results])
