"""The folder of built libraries. It is private to its user and bounded; anything in it may be damaged or missing."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

LIMIT_BYTES = 1 << 29


def digest(*parts: str | bytes) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def folder() -> Path:
    """$GRADKILN_CACHE, or the user's cache folder."""
    if chosen := os.environ.get("GRADKILN_CACHE"):
        return Path(chosen).absolute()
    import platformdirs

    return platformdirs.user_cache_path("gradkiln")


@functools.cache
def _spare() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gradkiln-", ignore_cleanup_errors=True)


def _is_private(place: Path) -> bool:
    """Libraries are code, so a folder that others can write to is not used."""
    status = place.stat()
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _fetch_from(place: Path, name: str, make: Callable[[Path], None]) -> Path:
    path, receipt = place / name, place / f"{name}.sha"
    with contextlib.suppress(OSError):
        if receipt.read_bytes() == hashlib.sha256(path.read_bytes()).digest():
            with contextlib.suppress(OSError):
                os.utime(path)
            return path
    # Files appear by renaming, so processes that race each see a whole one.
    with tempfile.TemporaryDirectory(dir=place, prefix="building-") as scratch:
        made, made_receipt = Path(scratch, name), Path(scratch, "receipt")
        make(made)
        made_receipt.write_bytes(hashlib.sha256(made.read_bytes()).digest())
        made.replace(path)
        made_receipt.replace(receipt)
    if name.startswith("0"):  # One build in sixteen pays for listing the folder.
        trim(place, keep=path)
    return path


def fetch(name: str, make: Callable[[Path], None]) -> Path:
    """The cached file `name`, which `make(path)` writes if it is absent or damaged.

    Where the cache cannot be used, because it is read-only, full or not private, a temporary folder stands in.
    """
    with contextlib.suppress(OSError):
        place = folder() / "built"
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(place):
            return _fetch_from(place, name, make)
    place = Path(_spare().name)
    place.mkdir(mode=0o700, exist_ok=True)  # A forked child may have removed it on its way out.
    return _fetch_from(place, name, make)


def trim(place: Path, keep: Path) -> None:
    """Remove the files used longest ago, until the rest fit the limit."""
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        files = [(path.stat(), path) for path in place.iterdir() if path.is_file() and path.suffix != ".sha"]
        total = 0
        for status, path in sorted(files, key=lambda entry: -entry[0].st_mtime):
            total += status.st_size
            if total > LIMIT_BYTES and path != keep:
                path.unlink()
                Path(f"{path}.sha").unlink(missing_ok=True)
