"""Writing a file so that a crash cannot damage it, and reading safetensors files with checks."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

PathLike = str | os.PathLike[str]

_CHECKSUM = "gradkiln.sha256"
_STORED_TYPES = {
    "BOOL": "?",
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BF16": "<u2",
}


def write_atomically(function: str, path: PathLike, content: bytes) -> None:
    """Afterwards, or after a crash at any moment, `path` holds either all of `content` or what it held before."""
    target = Path(os.path.realpath(path))  # Renaming onto a link would replace the link.
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        try:
            with open(partial, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                partial.chmod(target.stat().st_mode)
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        advice = "; create its folder first" if isinstance(error, FileNotFoundError) else ""
        raise type(error)(f"{function}: cannot write {os.fspath(path)}: {error.strerror}{advice}") from None


def _checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> str:
    names = sorted(arrays)
    layout = [(name, arrays[name].dtype.str, arrays[name].shape) for name in names]
    digest = hashlib.sha256(json.dumps([sorted(metadata.items()), layout]).encode())
    for name in names:
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write_safetensors(
    function: str, path: PathLike, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> None:
    """Write named arrays and text atomically, with a checksum over both."""
    if "__metadata__" in arrays:
        raise ValueError(f"{function}: safetensors keeps the name '__metadata__' for itself; choose another")
    # The library writes an array's memory as it lies, whatever its strides.
    packed = {name: np.asarray(array, array.dtype.newbyteorder("<"), order="C") for name, array in arrays.items()}
    content = safetensors.numpy.save(packed, {**metadata, _CHECKSUM: _checksum(packed, metadata)})
    write_atomically(function, path, content)


def read_safetensors(function: str, path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the text of a safetensors file, whoever wrote it. Half-precision floats widen to float32."""
    name = os.fspath(path)
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise type(error)(f"{function}: cannot read {name}: {error.strerror}") from None
    try:
        entries = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        if content.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
            raise ValueError(
                f"{function}: {name} is a pickle or zip file, as torch.save writes, and loading those can run code; "
                "save it again with safetensors.torch.save_file(model.state_dict(), path)"
            ) from None
        raise ValueError(f"{function}: {name} is cut short, damaged or not a safetensors file ({error})") from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    metadata = dict(header.get("__metadata__") or {})
    arrays = {}
    for key, entry in sorted(entries, key=lambda pair: pair[0]):
        if entry["dtype"] not in _STORED_TYPES:
            raise ValueError(f"{function}: {key!r} in {name} has type {entry['dtype']}; convert it to float32 first")
        array = np.frombuffer(entry["data"], _STORED_TYPES[entry["dtype"]]).reshape(entry["shape"])
        if entry["dtype"] == "BF16":  # The upper half of a float32.
            array = np.asarray(array.astype(np.uint32) << 16).view(np.float32)
        arrays[key] = array.astype(np.float32) if entry["dtype"] == "F16" else array
    if _CHECKSUM in metadata and metadata.pop(_CHECKSUM) != _checksum(arrays, metadata):
        raise ValueError(f"{function}: {name} is damaged: its contents do not match its checksum; use another copy")
    return arrays, metadata
