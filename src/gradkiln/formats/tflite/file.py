"""From a file's bytes to plain records. The schema's reader checks nothing, so every claim is checked here."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tflite

from gradkiln.core import dtypes
from gradkiln.core.dtypes import DType, float32, highest, is_integer, lowest
from gradkiln.formats.ports import UnsupportedError
from gradkiln.primitives.quantized.grids import Grid
from gradkiln.primitives.quantized.sliding import BYTES

_MOST_RECORDS, _MOST_RANK, _LONGEST_AXIS, _MOST_ELEMENTS = 30_000, 8, 2**24, 2**30
_READS_OF_A_BYTE, _FREE_READS = 16, 1 << 20
"""Records may share their arrays. Without a limit, a small file could ask for any amount of work."""


def names_of(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if type(code) is int and name[0] != "_"}


_OPERATORS, _OPTIONS, _TYPES = map(names_of, (tflite.BuiltinOperator, tflite.BuiltinOptions, tflite.TensorType))
_DTYPES = {dtype.name.upper(): dtype for dtype in dtypes.ALL} | {"FLOAT16": float32}


class Slot(NamedTuple):
    """One of the file's tensors."""

    name: str
    shape: tuple[int, ...]
    varies: tuple[bool, ...]
    dtype: DType
    value: np.ndarray | None
    scales: np.ndarray  # Empty, unless it is quantised.
    zeros: np.ndarray
    axis: int  # That of the scales, if there are several.
    is_half: bool  # Whether the file has float16 for this float32.

    @property
    def grid(self) -> Grid | None:
        is_plain = len(self.scales) == 1 and self.dtype in BYTES
        return Grid(float(self.scales[0]), int(self.zeros[0]), self.dtype) if is_plain else None


class Step(NamedTuple):
    kind: str
    inputs: tuple[int, ...]  # Of slots. One that is left out is -1.
    outputs: tuple[int, ...]
    options: dict[str, Any]


class Model(NamedTuple):
    slots: dict[int, Slot]
    steps: list[Step]
    inputs: dict[str, int]
    outputs: dict[str, int]


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


class _Reader:
    def __init__(self, content: bytes) -> None:
        self.content, self.root = content, tflite.Model.GetRootAs(content, 0)
        self.allowance = _READS_OF_A_BYTE * len(content) + _FREE_READS
        self.slots: dict[int, Slot] = {}
        self.problems: set[str] = set()

    def charge(self, size: int) -> None:
        self.allowance -= size
        require(self.allowance >= 0, "its records use far more bytes than it has")

    def vector(self, table: Any, field: str, longest: float = math.inf) -> np.ndarray:
        length = getattr(table, f"{field}Length")()
        require(length <= longest, f"a record has {length:,} entries in its {field}")
        self.charge(length)
        return getattr(table, f"{field}AsNumpy")() if length else np.zeros(0, np.int64)

    def entry(self, table: Any, field: str, index: int) -> Any:
        require(
            0 <= index < getattr(table, f"{field}Length")(), f"it names entry {index} of its {field}, which is missing"
        )
        return getattr(table, field)(index)

    def text(self, raw: bytes | None) -> str:
        self.charge(len(raw or b""))
        return (raw or b"").decode()

    def slot(self, graph: Any, index: int) -> None:
        if index not in self.slots:
            require(len(self.slots) < _MOST_RECORDS, f"it has more than {_MOST_RECORDS:,} tensors")
            self.slots[index] = self._slot(self.entry(graph, "Tensors", index), index)
        value = self.slots[index].value
        self.charge(0 if value is None else value.size)

    def _slot(self, tensor: Any, index: int) -> Slot:
        name, kind = self.text(tensor.Name()) or f"tensor{index}", _TYPES.get(tensor.Type(), f"type {tensor.Type()}")
        shape, signature = (self.vector(tensor, field, _MOST_RANK).tolist() for field in ("Shape", "ShapeSignature"))
        fits = all(0 <= size <= _LONGEST_AXIS for size in shape) and math.prod(shape) <= _MOST_ELEMENTS
        require(fits and len(signature) in (0, len(shape)), f"the tensor {name!r:.80} has the shape {shape}")
        dtype, grid, empty = _DTYPES.get(kind, float32), tensor.Quantization(), np.zeros(0)
        is_quantized = grid is not None and is_integer(dtype)
        scales, zeros = (self.vector(grid, field) if is_quantized else empty for field in ("Scale", "ZeroPoint"))
        axis = grid.QuantizedDimension() if len(scales) > 1 and len(shape) > 1 else 0
        problems = {
            f"{kind} tensors": kind not in _DTYPES,
            "sparse tensors": tensor.Sparsity() is not None,
            "variable tensors": tensor.IsVariable(),
            "quantisation by blocks": grid is not None and grid.DetailsType(),
            f"quantised {kind} tensors": len(scales) and dtype not in (*BYTES, dtypes.int32),
        }
        self.problems.update(problem for problem, holds in problems.items() if holds)
        value = None if any(problems.values()) else self._value(tensor, name, shape, np.dtype(kind.lower()))
        if kind == "FLOAT16" and value is None:
            self.problems.add("FLOAT16 activations")
        if len(scales) and dtype in BYTES:
            zeros = zeros if len(zeros) else np.zeros(1, np.int64)
            require(
                ((scales > 0) & np.isfinite(scales)).all()
                and len(zeros) in (1, len(scales))
                and lowest(dtype) <= zeros.min() <= zeros.max() <= highest(dtype)
                and (len(scales) == 1 or (value is not None and shape[axis : axis + 1] == [len(scales)] and axis >= 0)),
                f"the scales or zero points of the tensor {name!r:.80} are wrong",
            )
        varies = tuple(size < 0 for size in signature or shape)
        value = value if value is None else value.astype(dtype)
        return Slot(name, tuple(shape), varies, dtype, value, scales, zeros, axis, kind == "FLOAT16")

    def _value(self, tensor: Any, name: str, shape: list[int], stored: np.dtype) -> np.ndarray | None:
        if not tensor.Buffer():
            return None
        buffer = self.entry(self.root, "Buffers", tensor.Buffer())
        raw = self.vector(buffer, "Data")
        if buffer.Offset() > 1:  # The array lies after the records.
            raw = np.frombuffer(self.content, np.uint8, buffer.Size(), buffer.Offset())
            self.charge(len(raw))
        if not len(raw) and 0 not in shape:
            return None
        require(
            len(raw) == math.prod(shape) * stored.itemsize, f"the tensor {name!r:.80} has the wrong number of bytes"
        )
        return np.frombuffer(raw.tobytes(), stored.newbyteorder("<")).reshape(shape)

    def options(self, operator: Any) -> dict[str, Any]:
        """Under the schema's names, as in stride_w."""
        table, kind = operator.BuiltinOptions(), getattr(tflite, _OPTIONS.get(operator.BuiltinOptionsType(), ""), None)
        if table is None or kind is None:
            return {}
        record, found = kind(), {}
        record.Init(table.Bytes, table.Pos)
        for field, getter in vars(kind).items():
            if isinstance(getter, Callable) and not isinstance(getter, classmethod) and field[0] != "_":  # type: ignore[arg-type]
                if hasattr(kind, f"{field}AsNumpy"):
                    found[field] = self.vector(record, field, _MOST_RANK).tolist()
                elif getter.__code__.co_argcount == 1 and not field.endswith(("AsNumpy", "Length", "IsNone")):
                    found[field] = getter(record)
        return {re.sub("(?<=.)(?=[A-Z])", "_", field).lower(): value for field, value in found.items()}

    def step(self, graph: Any, operator: Any, known: Callable[[str], bool]) -> Step:
        code = self.entry(self.root, "OperatorCodes", operator.OpcodeIndex())
        kind = _OPERATORS.get(code.BuiltinCode(), f"operator {code.BuiltinCode()}")
        if not known(kind):
            self.problems.add(f"the custom operator {self.text(code.CustomCode())!r:.60}" if kind == "CUSTOM" else kind)
            return Step(kind, (), (), {})
        inputs, outputs = (self.vector(operator, field, _MOST_RECORDS).tolist() for field in ("Inputs", "Outputs"))
        self.charge(64 * len(inputs + outputs))  # Each costs as much work as many bytes of weights.
        for index in [index for index in inputs if index != -1] + outputs:
            self.slot(graph, index)
        require(outputs, f"a {kind} has no result")
        return Step(kind, tuple(inputs), tuple(outputs), self.options(operator))

    def ports(self, graph: Any, field: str) -> dict[str, int]:
        """In the graph's order. A signature has the names that the model's author chose."""
        indices, names = self.vector(graph, field, _MOST_RECORDS).tolist(), {}
        if self.root.SignatureDefsLength() and (signature := self.root.SignatureDefs(0)).SubgraphIndex() == 0:
            count = min(getattr(signature, f"{field}Length")(), len(indices))
            names = {
                entry.TensorIndex(): self.text(entry.Name()) for entry in map(getattr(signature, field), range(count))
            }
        found: dict[str, int] = {}
        for place, index in enumerate(indices):
            self.slot(graph, index)
            name = names.get(index) or self.slots[index].name
            found[f"{name}_{place}" if name in found else name] = index
        require(len(found) == len(indices), f"two of its {field.lower()} have one name")
        return found


def read_model(content: bytes, known: Callable[[str], bool]) -> Model:
    """Raises ValueError for damage, and one UnsupportedError for all that is not `known`."""
    try:
        reader = _Reader(content)
        graph = reader.entry(reader.root, "Subgraphs", 0)
        require(graph.OperatorsLength() <= _MOST_RECORDS, f"it has more than {_MOST_RECORDS:,} operators")
        steps = [reader.step(graph, graph.Operators(index), known) for index in range(graph.OperatorsLength())]
        model = Model(reader.slots, steps, reader.ports(graph, "Inputs"), reader.ports(graph, "Outputs"))
    except (AttributeError, IndexError, OverflowError, TypeError, struct.error):
        raise ValueError("a record lies outside the file") from None
    if reader.problems:
        raise UnsupportedError(
            f"this model needs what gradkiln does not support: {', '.join(sorted(reader.problems)):.1000}. Convert it "
            "to float32 or int8 with the operators of gradkiln.tflite.supported_operators()"
        )
    require(model.outputs, "it has no outputs")
    return model
