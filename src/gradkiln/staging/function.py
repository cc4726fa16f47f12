"""`jit`, and the compiled function that it returns."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from gradkiln.core.body import Body
from gradkiln.staging.binding import MISS
from gradkiln.staging.guests import bridge
from gradkiln.staging.python.authors import Author, author_of_class
from gradkiln.staging.sizing import Request
from gradkiln.staging.versions import Summary, Versions
from gradkiln.tensors import tree
from gradkiln.tensors.stateful import Stateful

if TYPE_CHECKING:
    from gradkiln.backends.c.profile import Profile
    from gradkiln.compiler.ir.program import Program

_PROFILE_SECONDS = 0.5


Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)


class Compiled(Generic[Parameters, Result]):
    """A function compiled by `jit`. It keeps a version for each kind of call that it has seen.

    `graph`, `source`, `arena_size` and the like describe the version for the arguments given, compiling it if need
    be but not running it, or with no arguments the version used last.
    """

    __slots__ = ("__dict__", "__weakref__", "_versions")

    def __init__(self, function: Callable[..., Any], check: bool, request: Request | None = None) -> None:
        self._versions = Versions(function, check, request)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        result = self._versions.first(arguments, keywords, None)
        return self._versions.dispatch(arguments, keywords) if result is MISS else result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A decorated function is pickled by name, like any other, and one made by a call by its parts."""
        home = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        return (
            name
            if getattr(home, name, None) is self
            else (type(self), (self.function, self._versions.check, self._versions.request))
        )

    @property
    def function(self) -> Any:
        """What was compiled, to call eagerly."""
        return self._versions.function

    @property
    def compile_count(self) -> int:
        """How many times the compiler has run."""
        return self._versions.natives.compile_count

    @property
    def trace_count(self) -> int:
        """How many times the function's Python has been traced."""
        return self._versions.trace_count

    def _summary(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Summary:
        if self._versions.latest is not None and not arguments and not keywords:
            return self._versions.latest
        return self._versions.describe(arguments, keywords)[0].summary

    def example_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments like those of the version used last, with zeros for arrays and tensors. Empty before any call."""
        return ((), {}) if self._versions.latest is None else self._versions.latest.example()

    def _native(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        executable = self._summary(arguments, keywords).executable
        if not hasattr(executable, "program"):
            raise RuntimeError(f"{name}: without a C compiler there is no native code; install gcc, clang or ziglang")
        return executable

    def program(self, /, *arguments: Any, **keywords: Any) -> Program:
        """The kernels and loops that the compiler made, which print as a listing."""
        return self._native("program", arguments, keywords).program

    def source(self, /, *arguments: Any, **keywords: Any) -> str:
        """The generated C."""
        return self._native("source", arguments, keywords).source

    def arena_size(self, /, *arguments: Any, **keywords: Any) -> int:
        """The bytes that hold all temporaries. They are allocated once, when compiling."""
        return self.program(*arguments, **keywords).arena_bytes

    def profile(self, /, *arguments: Any, **keywords: Any) -> Profile:
        """Time, arithmetic and bytes for each kernel, on these arguments and a copy of the state."""
        from gradkiln.backends.c.profile import profile

        version, values = self._versions.describe(arguments, keywords)
        if version.binding.executable.device != "cpu":
            raise RuntimeError("profile: this function runs on the GPU; time its kernels with NVIDIA's Nsight Systems")
        return profile(self._native("profile", (), {}), version.binding.input_values(values), _PROFILE_SECONDS)

    def graph(self, /, *arguments: Any, **keywords: Any) -> Body:
        """The traced graph, which prints as a listing."""
        return self._summary(arguments, keywords).body


class CompiledObject(Compiled[..., Any]):
    """A module, or another callable object, whose calls are compiled. In every other way it is that object."""

    __slots__ = ()

    def __init__(self, function: Any, check: bool, request: Request | None = None) -> None:
        object.__setattr__(self, "_versions", Versions(function, check, request))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.function.__class__

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return vars(self.function)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.function, name)
        if type(value) is not types.MethodType or value.__self__ is not self.function:
            return value

        @functools.wraps(value)
        def method(*arguments: Any, **keywords: Any) -> Any:
            """`gk.jit(model).eval()` stays compiled."""
            return self if (result := value(*arguments, **keywords)) is self.function else result

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.function, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.function, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return CompiledObject, (self.function, self._versions.check, self._versions.request)

    def __repr__(self) -> str:
        return f"jit({self.function!r})"

    def __bool__(self) -> bool:
        return bool(self.function)

    def __len__(self) -> int:
        return len(self.function)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.function)

    def __getitem__(self, key: Any) -> Any:
        return self.function[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.function[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.function[key]


@functools.cache
def _register_modules() -> None:
    """A transform makes a copy of a module, and traces or runs that as it is."""
    tree.register(CompiledObject, lambda compiled: ([compiled.function], None), lambda _, parts: next(iter(parts)))


class _Options(TypedDict, total=False):
    check: bool
    dynamic_axes: Mapping[str, Mapping[int, str]] | None
    max_sizes: Mapping[str, int] | None


@overload
def jit(function: Stateful, **options: Unpack[_Options]) -> Any: ...
@overload
def jit(function: Callable[Parameters, Result], **options: Unpack[_Options]) -> Compiled[Parameters, Result]: ...
@overload
def jit(**options: Unpack[_Options]) -> Callable[[Callable[Parameters, Result]], Compiled[Parameters, Result]]: ...
def jit(
    function: Any = None, *, check: bool = False, dynamic_axes: Any = None, max_sizes: Any = None, **others: Any
) -> Any:
    """Compile a function, with the parameters, gradients and optimiser state that it touches, to one native call.

    Arrays, tensors and floats are run-time inputs; integers, bools and strings are constants. All else that
    the function reads is guarded. With `check`, every call is traced again and raises if a guard missed a change.
    An axis that keeps changing becomes a run-time size. Or else `dynamic_axes`, such as `{"x": {0: "batch"}}`, names
    the axes that are, and `max_sizes` their largest sizes.
    """
    if others:
        raise TypeError(
            f"jit: got {', '.join(others)}, but the options are check, dynamic_axes and max_sizes. Integers, bools and "
            "strings are always static, and state is updated in place without donating it"
        )
    request = Request(dynamic_axes or {}, max_sizes or {}) if dynamic_axes is not None or max_sizes else None
    if function is None:
        return functools.partial(jit, check=check, dynamic_axes=dynamic_axes, max_sizes=max_sizes)
    if not callable(function):
        raise TypeError(f"jit: got {type(function).__name__}; pass a function or a module")
    bridge()  # It tells whose classes are PyTorch's.
    if not isinstance(function, Stateful) and (
        isinstance(function, type) or author_of_class(type(function)) not in (Author.USER, Author.GUEST)
    ):
        return Compiled(function, check, request)
    _register_modules()
    return CompiledObject(function, check, request)
