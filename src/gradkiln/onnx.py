"""Loading and saving ONNX models. This needs the `onnx` extra."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("gradkiln.onnx needs the onnx package: pip install onnx", name="onnx")

from gradkiln.formats.onnx.backend import Backend
from gradkiln.formats.onnx.module import OnnxModule, load, supported_operators
from gradkiln.formats.onnx.values import UnsupportedError
from gradkiln.formats.onnx.writing.model import save
from gradkiln.formats.ports import Port

__all__ = ["Backend", "OnnxModule", "Port", "UnsupportedError", "load", "save", "supported_operators"]
