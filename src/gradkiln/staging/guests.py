"""What `jit` asks of the bridge to PyTorch. That lies in a layer above, and is loaded only if the user has PyTorch."""

from __future__ import annotations

import functools
import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradkiln.primitives.control.calls import Engine
    from gradkiln.staging.plan import Writer
    from gradkiln.staging.python.places import Place
    from gradkiln.staging.templates import Call, Outputs
    from gradkiln.tensors.tensor import Tensor


def bridge() -> Any:
    """The module `gradkiln.pytorch.bridge`, if PyTorch has been imported and that knows its version."""
    return _load() if getattr(sys.modules.get("torch"), "Tensor", None) is not None else None


@functools.cache
def _load() -> Any:
    is_known = importlib.import_module("gradkiln.pytorch").is_supported()
    return importlib.import_module("gradkiln.pytorch.bridge") if is_known else None


@dataclass
class FileNotes:
    """What a trace for a file tells of the guest's state."""

    names: dict[Tensor, str] = field(default_factory=dict)
    gradients: set[Tensor] = field(default_factory=set)  # They are state only if some function reads them.
    left_behind: set[Tensor] = field(default_factory=set)  # The gradients that are there after the call,
    taken_as_absent: set[Tensor] = field(default_factory=set)  # and those that it would add to or use if they were.
    in_training: list[Any] = field(default_factory=list)  # Modules.
    updates_parameters: bool = False


class Link(ABC):
    """What one version does to the guest's tensors on each call."""

    notes: FileNotes
    is_plain: bool
    """Whether `commit` has nothing to do but `convert` the results in `converted`, when the link `is_ready`."""
    converted: set[int]
    convert: Callable[[Any], Any]
    engine: Engine
    """Set by the binding: it compiles what a later derivative needs."""

    @abstractmethod
    def write_tests(self, writer: Writer) -> dict[int, str]:
        """Write the guards, and give an expression for the array in each slot that holds a guest's tensor.

        The expression is empty for a tensor that the function does not use.
        """

    @abstractmethod
    def readiness(self, writer: Writer) -> list[str]:
        """The conditions under which `prepare` would do nothing."""

    @abstractmethod
    def prepare(self) -> None:
        """Give the state the memory that this call must use. That rings its alarms."""

    @abstractmethod
    def start(self, leaves: Sequence[Any]) -> Any:
        """Just before native code runs. What it returns goes to `commit`, or after a failure to `abandon`."""

    @abstractmethod
    def abandon(self, started: Any) -> None: ...

    @abstractmethod
    def commit(self, call: Call, started: Any) -> None:
        """Put the guest's tensors among the results, and do to its objects what the function does."""


class Guest(ABC):
    """Another library's part in one trace. It computes as it always does, and each operation is also recorded."""

    @abstractmethod
    def owns(self, value: Any) -> bool:
        """Whether this is one of its tensors or generators, which it guards itself."""

    @abstractmethod
    def is_inert(self, value: Any) -> bool:
        """Whether this is one of its objects that never changes."""

    @abstractmethod
    def version_of(self, holder: dict[Any, Any]) -> int:
        """A number that changes with the dict."""

    @abstractmethod
    def listening(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def enter(self, position: int, leaf: Any, tensor: Tensor) -> Any:
        """What the function gets for an argument, which is `tensor` in the trace."""

    @abstractmethod
    def lift(self, place: Place) -> Any:
        """The place's value, if it has made run-time inputs of the tensors there."""

    @abstractmethod
    def see_method(self, owner: Any, name: str) -> None:
        """A built-in method of something that it `owns` is about to run."""

    @abstractmethod
    def tensor_for(self, value: Any) -> Tensor:
        """One of its tensors, for an operation of ours."""

    @abstractmethod
    def settle(self, result: Any) -> Any:
        """The function has returned, and Python is still watched. Gives the result to go on with."""

    @abstractmethod
    def claims(self, leaf: Any) -> bool:
        """Whether it can make this part of a result again."""

    @abstractmethod
    def finish(self, outputs: Outputs) -> Link | None:
        """Add to a reusable trace, and take back what it did. Otherwise what it computed stands."""

    @abstractmethod
    def undo(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
