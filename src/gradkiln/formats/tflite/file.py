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
_LARGEST_VARIABLE = 2**22
"""It takes memory on loading, but no room in the file."""
_READS_OF_A_BYTE, _FREE_READS = 16, 1 << 20
"""Records may share their arrays. Without a limit, a small file could ask for any amount of work."""


def names_of(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if type(code) is int and name[0] != "_"}


_OPERATORS, _OPTIONS, _TYPES = map(names_of, (tflite.BuiltinOperator, tflite.BuiltinOptions, tflite.TensorType))
_DTYPES = {dtype.name.upper(): dtype for dtype in dtypes.ALL} | {"FLOAT16": float32, "RESOURCE": dtypes.bool_}
RECURRENT = ("SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM")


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
    is_variable: bool

    @property
    def zero(self) -> np.ndarray:
        return np.array(self.grid.zero if self.grid else 0, self.dtype)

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
    setup: Model | None  # The graph that runs once, before the first call.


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

    def slot(self, graph: Any, index: int, *, may_be_int16: bool = False) -> None:
        if index not in self.slots:
            require(len(self.slots) < _MOST_RECORDS, f"it has more than {_MOST_RECORDS:,} tensors")
            self.slots[index] = self._slot(self.entry(graph, "Tensors", index), index)
        slot = self.slots[index]
        self.charge(0 if slot.value is None else slot.value.size)
        if len(slot.scales) and slot.dtype not in (*BYTES, dtypes.int32, *[dtypes.int16] * may_be_int16):
            self.problems.add(f"quantised {slot.dtype.name.upper()} tensors")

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
            "quantisation by blocks": grid is not None and grid.DetailsType(),
        }
        self.problems.update(problem for problem, holds in problems.items() if holds)
        is_variable = bool(tensor.IsVariable())
        require(not is_variable or math.prod(shape) <= _LARGEST_VARIABLE, f"a variable has the shape {shape}")
        is_empty = any(problems.values()) or is_variable or kind == "RESOURCE"
        value = None if is_empty else self._value(tensor, name, shape, np.dtype(kind.lower()))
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
        return Slot(name, tuple(shape), varies, dtype, value, scales, zeros, axis, kind == "FLOAT16", is_variable)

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
        for place, index in enumerate(inputs + outputs):
            if index != -1 or place >= len(inputs):
                self.slot(graph, index, may_be_int16=kind in RECURRENT and 0 < place < len(inputs))
        require(bool(outputs) != (kind in ("ASSIGN_VARIABLE", "CALL_ONCE")), f"a {kind} has {len(outputs)} results")
        options = self.options(operator)
        if kind in RECURRENT:
            inner = self.vector(operator, "Intermediates", _MOST_RECORDS).tolist()
            options["intermediates"] = [self._slot(self.entry(graph, "Tensors", own), own).grid for own in inner]
        return Step(kind, tuple(inputs), tuple(outputs), options)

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

    def model(self, number: int, known: Callable[[str], bool]) -> Model:
        graph, slots = self.entry(self.root, "Subgraphs", number), dict[int, Slot]()
        self.slots = slots
        require(graph.OperatorsLength() <= _MOST_RECORDS, f"it has more than {_MOST_RECORDS:,} operators")
        steps = [self.step(graph, graph.Operators(index), known) for index in range(graph.OperatorsLength())]
        inputs, outputs = self.ports(graph, "Inputs"), self.ports(graph, "Outputs")
        setups = [step.options.get("init_subgraph_index", 0) for step in steps if step.kind == "CALL_ONCE"]
        require(not setups or (len(setups) == 1 and setups[0] and not number), "it has a CALL_ONCE that is wrong")
        return Model(slots, steps, inputs, outputs, self.model(setups[0], known) if setups else None)


def read_model(content: bytes, known: Callable[[str], bool]) -> Model:
    """Raises ValueError for damage, and one UnsupportedError for all that is not `known`."""
    try:
        reader = _Reader(content)
        model = reader.model(0, known)
    except (AttributeError, IndexError, OverflowError, TypeError, struct.error):
        raise ValueError("a record lies outside the file") from None
    if reader.problems:
        raise UnsupportedError(
            f"this model needs what gradkiln does not support: {', '.join(sorted(reader.problems)):.1000}. Convert it "
            "to float32 or int8 with the operators of gradkiln.tflite.supported_operators()"
        )
    require(model.outputs, "it has no outputs")
    return model
