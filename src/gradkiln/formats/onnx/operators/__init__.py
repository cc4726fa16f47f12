"""ONNX's operators as functions on tensors, one file to a family. Importing this package fills the table."""

from gradkiln.formats.onnx.operators import (
    classical,
    control,
    elementwise,
    indexing,
    integers,
    layers,
    recurrent,
    reductions,
    resizing,
    shapes,
    signals,
    windows,
)

__all__ = [
    "classical",
    "control",
    "elementwise",
    "indexing",
    "integers",
    "layers",
    "recurrent",
    "reductions",
    "resizing",
    "shapes",
    "signals",
    "windows",
]
