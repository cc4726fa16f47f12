"""Telling the files that the library reads apart."""

from __future__ import annotations

import gzip
import zlib


def file_kind(function: str, path: str) -> str:
    """One of safetensors, kann, idx and onnx, by content."""
    from gradkiln.formats.kann.wrappers import is_packed

    with open(path, "rb") as file:
        start = file.read(16)
        if (start[8:9] == b"{" and start[5:8] == bytes(3)) or start.startswith((b"PK\x03\x04", b"\x80\x02")):
            return "safetensors"  # Its reader explains why pickles are refused.
        if start.startswith(b"\x1f\x8b"):
            try:
                with gzip.open(path) as unpacked:
                    start = unpacked.read(4)
            except (EOFError, OSError, zlib.error) as error:
                raise ValueError(f"{function}: {path} is a damaged gzip file ({error})") from None
        elif not start.startswith(b"\x08") and is_packed(start + file.read()):
            return "kann"
    if start.startswith(b"KAN"):
        return "kann"
    if start.startswith(bytes(2)) and start[2:3] in (b"\x08", b"\x09", b"\x0b", b"\x0c", b"\x0d", b"\x0e"):
        return "idx"
    if start.startswith(b"\x08"):  # Writers put the field `ir_version` first.
        return "onnx"
    raise ValueError(f"{function}: {path} is not a graph file, safetensors file, KANN or ONNX model, or IDX data")
