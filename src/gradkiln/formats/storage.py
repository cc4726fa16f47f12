"""Reading and writing whole files: within limits, gzipped or not, and so that a crash cannot damage one."""

from __future__ import annotations

import errno
import gzip
import hashlib
import io
import json
import os
import secrets
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from gradkiln.core.dtypes import bfloat16, complex_of, is_complex, is_half

PathLike = str | os.PathLike[str]

PICKLES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
"""How the files of `torch.save` and `pickle` start."""
LARGEST_FILE = 64 << 30
LARGEST_UNPACKED = 1 << 30
"""Of a compressed file, whose size is known only once it has been unpacked."""
LARGEST_DESCRIPTION = 90_000_000
"""Of the names and text in a safetensors file. That library stops at 100 MB, its own bookkeeping included."""

_CHECKSUM = "gradkiln.sha256"
_PAIRS = "gradkiln.complex"
"""Lists the complex arrays. As safetensors lacks complex128, they are stored with a last axis for the two parts."""
_SUMMED = ("gradkiln.checkpoint", "gradkiln.graph")
"""Keys of the files that are written with a checksum, so that damage to its own key does not switch it off."""
_STORED_TYPES = {
    "BOOL": "?",
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (4, 8)},
    **dict.fromkeys(["F16", "BF16"], "<u2"),
    "C64": "<c8",
}


def read_stream(stream: Any) -> bytes:
    """All that a decompressor gives. Raises ValueError with the reason."""
    chunks, size = [], 0
    while chunk := stream.read(1 << 20):
        chunks.append(chunk)
        if (size := size + len(chunk)) > LARGEST_UNPACKED:
            raise ValueError(f"it unpacks to more than {LARGEST_UNPACKED >> 20} MiB; unpack it first if that is right")
    return b"".join(chunks)


def is_safetensors(start: bytes) -> bool:
    return start[5:9] == b"\0\0\0{"


def is_gzipped(start: bytes) -> bool:
    """A safetensors file starts with a length, which may spell any magic number."""
    return start.startswith(b"\x1f\x8b") and not is_safetensors(start)


def gunzip(content: bytes) -> bytes:
    """What is inside, if `content` is gzipped. Raises ValueError with the reason."""
    try:
        for _ in range(2):  # A browser may save a download that was compressed again on the way.
            if is_gzipped(content):
                content = read_stream(gzip.GzipFile(fileobj=io.BytesIO(content)))
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"its gzip stream is truncated or damaged ({error}); use another copy") from None
    return content


def read_raw(function: str, path: PathLike, limit: int = LARGEST_FILE) -> bytes:
    """The bytes of a file. One beyond the limit is refused unread."""
    name = os.fspath(path)
    try:
        if (size := os.path.getsize(name)) > limit:
            raise ValueError(f"{function}: {name} has {size:,} bytes, and the limit is {limit >> 30} GiB")
        return Path(name).read_bytes()
    except OSError as error:
        raise type(error)(f"{function}: cannot read {name}: {error.strerror}") from None


def read_file(function: str, path: PathLike, limit: int = LARGEST_FILE) -> bytes:
    """The contents of a file, gzipped or not, whatever its name says."""
    content = read_raw(function, path, limit)
    try:
        return gunzip(content)
    except ValueError as error:
        raise ValueError(f"{function}: cannot read {os.fspath(path)}: {error}") from None


def write_atomically(function: str, path: PathLike, content: bytes) -> None:
    """Afterwards, or after a crash at any moment, `path` holds either all of `content` or what it held before."""
    target = Path(os.path.realpath(path))  # Renaming onto a link would replace the link.
    # A name may have 255 bytes, and a character takes up to four.
    partial = target.parent / f".{target.name[:50]}.{secrets.token_hex(4)}.partial"
    try:
        # A rename would replace a device, a pipe or a read-only file as well.
        if target.exists() and not target.is_file():
            raise OSError(errno.EINVAL, "it is a folder, device or pipe; name a file")
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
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


def check_version(function: str, path: PathLike, found: object, own: int) -> None:
    """Every release reads all earlier versions."""
    if str(found) not in map(str, range(1, own + 1)):
        raise ValueError(
            f"{function}: {os.fspath(path)} has format version {found!s:.20}, and this gradkiln reads version {own}; "
            "upgrade gradkiln"
        )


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
    if len(json.dumps([dict(metadata), list(arrays)])) > LARGEST_DESCRIPTION:
        raise ValueError(
            f"{function}: what is not in arrays takes more than {LARGEST_DESCRIPTION // 10**6} MB; "
            "store long lists and texts as NumPy arrays"
        )
    if sum(array.nbytes for array in arrays.values()) > LARGEST_FILE - 2 * LARGEST_DESCRIPTION:
        raise ValueError(f"{function}: the file would exceed {LARGEST_FILE >> 30} GiB; save it in parts")
    # The library writes an array's memory as it lies, whatever its strides.
    pairs = {name: np.stack([own.real, own.imag], -1) for name, own in arrays.items() if is_complex(own.dtype)}
    metadata = {**metadata, **({_PAIRS: json.dumps(list(pairs))} if pairs else {})}
    packed = {
        name: np.asarray(own, own.dtype.newbyteorder("<"), order="C") for name, own in {**arrays, **pairs}.items()
    }
    bits = {name: own.view("<u2") if is_half(own.dtype) else own for name, own in packed.items()}
    content = safetensors.numpy.save(packed, {**metadata, _CHECKSUM: _checksum(bits, metadata)})
    write_atomically(function, path, content)


def read_safetensors(
    function: str, path: PathLike, *, widen: bool = True
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the text of a safetensors file, whoever wrote it. `widen` turns half floats into float32."""
    name, content = os.fspath(path), read_file(function, path)
    try:
        entries = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        if content.startswith(PICKLES):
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
        arrays[key] = np.frombuffer(entry["data"], _STORED_TYPES[entry["dtype"]]).reshape(entry["shape"])
    is_summed = not metadata.keys().isdisjoint((_CHECKSUM, *_SUMMED))
    if is_summed and metadata.pop(_CHECKSUM, None) != _checksum(arrays, metadata):
        raise ValueError(f"{function}: {name} is damaged: its checksum is missing or does not match; use another copy")
    for key, entry in entries:
        if entry["dtype"] == "F16":
            arrays[key] = arrays[key].view("<f2").astype(np.float32 if widen else np.float16, copy=False)
        elif entry["dtype"] == "BF16":  # The upper half of a float32.
            bits = arrays[key]
            arrays[key] = np.asarray(bits.astype(np.uint32) << 16).view(np.float32) if widen else bits.view(bfloat16())
    try:
        for key in json.loads(metadata.pop(_PAIRS, "[]")):
            arrays[key] = arrays[key].view(complex_of(arrays[key].dtype)).reshape(arrays[key].shape[:-1])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{function}: {name} is damaged: its list of complex arrays does not fit them") from None
    return arrays, metadata
