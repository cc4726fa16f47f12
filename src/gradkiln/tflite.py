"""Loading TensorFlow Lite (LiteRT) models. This needs the `tflite` extra."""

import importlib.util

if importlib.util.find_spec("tflite") is None:
    raise ModuleNotFoundError("gradkiln.tflite needs the tflite package: pip install tflite", name="tflite")

from gradkiln.formats.ports import UnsupportedError
from gradkiln.formats.tflite.module import TfliteModule, load, supported_operators

__all__ = ["TfliteModule", "UnsupportedError", "load", "supported_operators"]
