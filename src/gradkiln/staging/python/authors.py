"""Whose code a module holds, which decides how closely it is watched."""

from __future__ import annotations

import enum
import functools
import os
import sys
import threading
import traceback
from importlib.machinery import ExtensionFileLoader
from typing import Any

_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
_TRUSTED = ("gradkiln", "numpy", "optree")
_SILENT = [
    "_frozen_importlib",
    "_frozen_importlib_external",
    "_pydevd_bundle",
    "_pytest",
    "bdb",
    "colorama",
    "coverage",
    "debugpy",
    "importlib",
    "ipykernel",
    "linecache",
    "logging",
    "loguru",
    "pdb",
    "pprint",
    "pydevd",
    "traceback",
    "warnings",
    "_py_warnings",
    "zipimport",
]
guest_packages: set[str] = set()
"""Filled in by the bridge, when it is loaded."""


class Author(enum.Enum):
    USER = enum.auto()  # Installed packages too. All that it could reach is guarded.
    STANDARD = enum.auto()  # Python's own library, which counts as whoever calls it.
    TRUSTED = enum.auto()  # It keeps no state that a trace does not hear of.
    GUEST = enum.auto()  # PyTorch. Its code is not read, but all that its objects hold is guarded.
    SILENT = enum.auto()  # It prints, logs or imports. Neither it nor what it calls is watched.


def author_of(namespace: dict[str, Any]) -> Author:
    """Of the module that has these globals."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if package in _TRUSTED:
        return Author.TRUSTED
    if package in guest_packages:
        return Author.GUEST
    is_standard = package in sys.stdlib_module_names
    if is_standard and not str(namespace.get("__file__", _STANDARD_FOLDER)).startswith(_STANDARD_FOLDER):
        return Author.USER  # A module of the user's that shares the name.
    return Author.SILENT if package in _SILENT else Author.STANDARD if is_standard else Author.USER


def author_of_class(kind: type) -> Author:
    module = sys.modules.get(str(getattr(kind, "__module__", "")))
    return Author.USER if module is None else author_of(vars(module))


def guest_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if author_of_class(base) is Author.GUEST] if guest_packages else []


def is_the_users_own(namespace: dict[str, Any]) -> bool:
    """Whether the module is the user's, and no installed package."""
    return author_of(namespace) is Author.USER and "site-packages" not in str(namespace.get("__file__"))


def is_alone() -> bool:
    """Whether no other thread is in the user's own code."""
    others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    return not any(is_the_users_own(own.f_globals) for frame in others for own, _ in traceback.walk_stack(frame))


def has_extensions(namespace: dict[str, Any]) -> bool:
    """Whether the module belongs to a package of which a part is written in C."""
    return _has_extensions(str(namespace.get("__name__")).partition(".")[0])


@functools.cache
def _has_extensions(package: str) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.")]
    return any(isinstance(getattr(own, "__loader__", None), ExtensionFileLoader) for own in modules)
