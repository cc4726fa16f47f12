"""Telling the files that the library reads apart."""

from __future__ import annotations

import gzip
import zlib
from typing import Any

from gradkiln.formats.kann.wrappers import may_be_packed
from gradkiln.formats.storage import PICKLES, is_gzipped, is_safetensors


def file_kind(function: str, path: str) -> str:
    """One of safetensors, tflite, kann, idx and onnx, by the first bytes."""
    with open(path, "rb") as file:
        stream: Any = file
        try:
            for _ in range(2):  # As many layers as `gunzip` takes off.
                if is_gzipped(stream.peek(16)):
                    stream = gzip.GzipFile(fileobj=stream, mode="rb")
            start = stream.read(16)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{function}: {path} is a damaged gzip file ({error})") from None
    if start[4:8] == b"TFL3":
        return "tflite"
    if is_safetensors(start) or start.startswith(PICKLES):
        return "safetensors"  # Its reader explains why pickles are refused.
    if start.startswith(b"KAN") or may_be_packed(start):
        return "kann"
    if start.startswith(bytes(2)) and start[2:3] in (b"\x08", b"\x09", b"\x0b", b"\x0c", b"\x0d", b"\x0e"):
        return "idx"
    if start.startswith(b"\x08"):  # Writers put the field `ir_version` first.
        return "onnx"
    raise ValueError(
        f"{function}: {path} is not a graph file, safetensors file, KANN, ONNX or TensorFlow Lite model, or IDX data"
    )
