"""Watching Python while it runs a trace: which code starts, and what it does that compiled code could not repeat."""

from __future__ import annotations

import builtins
import contextvars
import datetime
import dis
import gc
import importlib.util
import inspect
import io
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from gradkiln.core.context import Source, context, user_source
from gradkiln.core.dim import Dim
from gradkiln.core.node import RunTimeValue
from gradkiln.staging.python.authors import Author, author_of, has_extensions
from gradkiln.staging.python.bytecode import names_in
from gradkiln.staging.python.entries import Entries, not_covered, tests_of
from gradkiln.staging.python.generators import Stream, global_generators
from gradkiln.staging.python.namespace import Namespace
from gradkiln.staging.python.places import Contents, ContextValue, Memory, Place
from gradkiln.staging.python.reach import MOST_PLACES, Reach
from gradkiln.tensors.tensor import Tensor

_PURE_OWNERS = frozenset([dict, list, tuple, set, frozenset, str, bytes, int, float])
_OUTSIDE = {
    "time": "reads the clock",
    **dict.fromkeys(["io", "_io", "posix", "nt"], "uses a file or the operating system"),
    **dict.fromkeys(["_socket", "select", "_posixsubprocess", "_winapi"], "talks to another program"),
}
_WITHOUT_EFFECT = ("fspath", "getpid", "cpu_count", "sched_getaffinity", "text_encoding")
_CLOCKS = ("now", "today", "utcnow")
_DRAW = "draw with gk.random, or outside and pass the numbers in"
_MOVE = "do that outside, and pass in what the function needs"


class Effect(NamedTuple):
    """Why a trace is right for its own call alone. It `is_reversible` if `undo` takes it back, or need not."""

    action: str
    source: Source | None
    remedy: str
    is_reversible: bool = True


class CannotUndo(BaseException):
    """Ends a trace just before something that could not be taken back. Users' code must not catch it."""


class _TypeOfStandIns(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or cls is not _type:
            return type(*arguments, **keywords) if cls is _type else super().__call__(*arguments, **keywords)
        kind = arguments[0].__class__ if issubclass(type(arguments[0]), RunTimeValue | Dim) else type(arguments[0])
        return cls if kind is type else kind

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, type) if cls is _type else super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, type) if cls is _type else super().__subclasscheck__(subclass)


class _type(type, metaclass=_TypeOfStandIns):
    """`type`, for the length of a trace. `isinstance` asks a stand-in for its class, but the built-in does not."""

    __class_getitem__ = classmethod(lambda cls, item: type[item])


def _len(value: Any) -> Any:
    """`len`, for the length of a trace. The built-in would make a number of a run-time size."""
    is_array = issubclass(type(value), Tensor | RunTimeValue) or hasattr(type(value), "__torch_dispatch__")
    return value.shape[0] if is_array and hasattr(value, "shape") and value.ndim else len(value)


class Watcher:
    """After `run`, `effects` is complete, and `changed` lists the places with other values.

    One that `must_undo` is for a trace that may have to be given up for another.
    """

    def __init__(
        self, lift: Callable[[Place], Any], *, is_hasty: bool = False, in_scope: bool = True, must_undo: bool = False
    ) -> None:
        self.must_undo = must_undo
        self.guest: Any = None
        self.replayed: set[Place] = set()  # The changes that the guest repeats on each call.
        self.forbids_effects = False
        self.reach = Reach(lift, is_hasty=is_hasty, hears_of_attributes=in_scope)
        self.effects: list[Effect] = []
        self.changed: list[Place] = []
        self.has_stand_ins = self.needs_real_values = False
        self.has_raised = False  # If it `must_undo`: whether an error of gradkiln's reached the user's code.
        self.first_line: Source | None = None  # Of the user's code.
        self._moved: list[Stream] = []
        self._silenced_by: Any = None  # The frame, or the built-in, during which nothing is watched.
        self._codes: dict[int, types.CodeType] = {}  # Those that need no second look.
        self._nested: set[int] = set()  # The code of functions that the trace may make.
        self._uses: dict[str, Source] = {}
        self._assignments: dict[str, Source] = {}
        self._shadowed: list[dict[str, Any]] = []
        self._missing_modules: set[str] = set()

    @property
    def is_silent(self) -> bool:
        """Whether the code that is running only prints or logs, and not to where the function can read it."""
        names = self.reach.names
        return self._silenced_by is not None and "StringIO" not in names.globals | names.attributes

    def run(self, roots: Any, function: Callable[..., Any], positional: Any = (), keywords: Any = None) -> Any:
        """Call the function, which can reach the tuple `roots`."""
        self._context = contextvars.copy_context()
        generators = global_generators().items()
        self._globals = {id(own): Stream(own, name) for name, own in generators if not self._is_the_guests(own)}
        self._previous: Any = sys.getprofile()
        self._chained = self._previous if callable(self._previous) else None
        try:
            sys.setprofile(self._see)
            self.silently(self.reach.visit, roots, "an argument")
            return function(*positional, **(keywords or {}))
        finally:
            self._stop()

    def _is_the_guests(self, value: Any) -> bool:
        return self.guest is not None and self.guest.owns(value)

    def _stop(self) -> None:
        self.must_undo = False
        was_displaced = getattr(sys.getprofile(), "__self__", None) is not self
        sys.setprofile(self._chained)
        if self._previous is not self._chained:
            self._previous.enable()  # cProfile's, which cannot be called from Python.
        for namespace in self._shadowed:
            for name, own in (("type", _type), ("len", _len)):
                if namespace.get(name) is own:
                    del namespace[name]
        self.reach.restore()
        self._silenced_by = None
        if was_displaced:
            self.note("starts a profiler", _MOVE)
        self._find_changes()

    def silently(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, unwatched. The walk must not be entered again from within itself."""
        before, self._silenced_by = self._silenced_by, self
        try:
            return self.unwatched(function, *arguments)
        finally:
            self._silenced_by = before

    def unwatched(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, which is the library's own work and far quicker without the hook."""
        profiler = sys.getprofile()
        is_own = getattr(profiler, "__self__", None) is self
        try:
            if is_own:
                sys.setprofile(None)
            return function(*arguments)
        finally:
            if is_own:
                sys.setprofile(profiler)

    def note(self, action: str, remedy: str, source: Source | None = None, *, is_reversible: bool = True) -> None:
        if self.forbids_effects:
            raise CannotUndo(action)
        self.effects.append(Effect(action, source or user_source(), remedy, is_reversible))

    def source_of(self, name: str) -> Source | None:
        return self._assignments.get(name) or self._uses.get(name)

    def undo(self, error: BaseException | None = None) -> None:
        """Take back what can be, and say so on the error that is the reason."""
        if error is not None and self.changed:
            error.add_note(f"A compiled call that fails changes nothing, so {self.changed[0].label!r} is as it was.")
        for place in self.changed:
            place.write(place.value)
        for stream in self._moved:
            stream.rewind()
        if self.guest is not None:
            self.guest.undo()

    def tests(self, names: Namespace) -> list[str]:
        """The conditions under which the trace would go the same way again, but for those that are announced."""
        reach = self.reach
        for place in reach.settled:
            names.keep(place.value)
        places = [place for place in reach.places.values() if place not in reach.announced]
        dicts = [place for place in places if isinstance(place, Entries)]
        tests = [place.test(names) for place in not_covered(places, dicts) if place not in reach.lifted]
        return tests + (tests_of(dicts, self.guest.version_of, names) if dicts else [])

    def compared_bytes(self) -> tuple[int, str]:
        """About how much memory the tests read, and the name of the largest part."""
        sizes = [
            (len(place.value[2]) if type(place) is Memory else _BYTES_PER_ENTRY * len(place.value), place.label)
            for place in self.reach.places.values()
            if type(place) in (Memory, Contents) and place not in self.reach.announced
        ]
        return sum(size for size, _ in sizes), max(sizes, default=(0, ""))[1]

    def _see(self, frame: types.FrameType, event: Any, argument: Any) -> None:
        if self._chained is not None:
            self._chained(frame, event, argument)
        if self._silenced_by is not None:
            if self._silenced_by is (frame if event == "return" else argument) and event != "c_call":
                self._silenced_by = None
        elif event == "call":
            if id(frame.f_code) not in self._codes:
                self._see_code(frame)
        elif event == "c_call":
            owner = argument.__self__
            if type(owner) not in _PURE_OWNERS and (owner is not builtins or argument is print or argument is input):
                self._see_built_in(frame, argument, owner)
        elif event == "return" and self.must_undo and argument is None:
            self.has_raised |= _raises_to_the_user(frame)
        if self.must_undo and self._silenced_by is None:
            self._stop_in_time()

    def _stop_in_time(self) -> None:
        if self.reach.iterators or not all(effect.is_reversible for effect in self.effects):
            self.must_undo = False
            raise CannotUndo

    def _see_code(self, frame: types.FrameType) -> None:
        code, author = frame.f_code, author_of(frame.f_globals)
        if author is Author.SILENT:
            self._silenced_by = frame
            return
        if author is Author.STANDARD and not _is_for_the_user(frame):
            return
        if author is Author.USER and self.has_stand_ins and has_extensions(frame.f_globals):
            # Its C may take a stand-in for some other object, and say nothing.
            if any(map(_holds_a_stand_in, frame.f_locals.values())):
                self.needs_real_values = True
        else:
            self._codes[id(code)] = code
        if author in (Author.TRUSTED, Author.GUEST) or self.reach.has_started(code):
            return
        names = names_in(code, code.co_firstlineno)
        self._nested.update(id(part) for part in code.co_consts if isinstance(part, types.CodeType))
        if author is Author.USER:
            self.first_line = self.first_line or (code.co_filename, code.co_firstlineno)
            for lines, sources in ((names.lines, self._uses), (names.assigned, self._assignments)):
                for name, line in lines.items():
                    sources.setdefault(name, (code.co_filename, line))
            if not names.only_calls_type and frame.f_globals.get("type") is _type:
                del frame.f_globals["type"]
            elif names.only_calls_type and "type" in names.globals and "type" not in frame.f_globals:
                frame.f_globals["type"] = _type
                self._shadowed.append(frame.f_globals)
            if context.sizes is not None and "len" in names.globals and "len" not in frame.f_globals:
                frame.f_globals["len"] = _len
                self._shadowed.append(frame.f_globals)
        if set(code.co_freevars) - {"__class__"} and id(code) not in self._nested and not self.reach.knows(code):
            # It was reached through something that the walk cannot see into, and a frame does not show its cells.
            for function in gc.get_referrers(code):
                if type(function) is types.FunctionType:
                    self.reach.visit(function, function.__name__)
        self.reach.start(code, frame.f_globals, names)
        for name, dots in names.imports:
            whole = importlib.util.resolve_name("." * dots + name, frame.f_globals.get("__package__"))
            for module in (whole, whole.partition(".")[0]):
                if module in sys.modules:
                    self.reach.visit(sys.modules[module], module)
                else:
                    self._missing_modules.add(module)

    def _see_built_in(self, frame: types.FrameType, function: Any, owner: Any) -> None:
        kind, name = type(owner), function.__name__
        if function is print:
            self._silenced_by = function
        elif kind is types.ModuleType:
            action = "starts a thread" if name.startswith("start_") else _OUTSIDE.get(owner.__name__)
            if function is input or (action is not None and name not in _WITHOUT_EFFECT):
                is_harmless = owner.__name__ == "time" or name == "urandom"
                action = "draws from the operating system" if name == "urandom" else action or "asks for input"
                self.note(action, _MOVE, _line_of(frame), is_reversible=is_harmless)
        elif self._is_the_guests(owner):
            self.guest.see_method(owner, name)
        elif kind is contextvars.ContextVar:
            place = ContextValue(owner, self._context, owner.name)
            self.reach.add(place)
            self.reach.visit(place.value, owner.name)
        elif name in _CLOCKS and isinstance(owner, type) and issubclass(owner, datetime.date):
            self.note(_OUTSIDE["time"], _MOVE, _line_of(frame))
        elif id(owner) in self._globals or id(owner) in self.reach.streams:
            self.note("draws from a generator that is not gradkiln's", _DRAW, _line_of(frame))
        elif id(owner) in self.reach.hidden and not issubclass(kind, (io.IOBase, datetime.date, datetime.timedelta)):
            action = f"calls {self.reach.hidden[id(owner)]}.{name}, which may read or change anything"
            self.note(action, _MOVE, _line_of(frame), is_reversible=False)

    def _find_changes(self) -> None:
        reach = self.reach
        changed = [place for place in reach.places.values() if place.has_changed()]
        self.changed = [place for place in changed if place not in reach.entries and place not in self.replayed]
        for place in self.changed:
            remedy = "keep that value in a tensor and choose with gk.cond or gk.where, or change it outside"
            self.note(f"changes {place.label!r}", remedy, self.source_of(place.label))
        streams = (reach.streams | self._globals).values()
        self._moved = [stream for stream in streams if stream.has_moved()]
        for stream in self._moved:
            source = self.source_of(stream.label) or self.source_of("random")
            self.note(f"draws from {stream.label}", _DRAW, source)
        if any(place.key == "seed" and place.holder["__name__"] == "numpy.random" for place in reach.settled):
            self.note("seeds np.random", _DRAW, self.source_of("seed"))  # Its state may end up as it was.
        for _, label in reach.iterators:
            self.note(f"advances the iterator or file {label!r}", _MOVE, self.source_of(label), is_reversible=False)
        for module in self._missing_modules & sys.modules.keys():
            self.note(f"imports {module}", _MOVE)
        if reach.is_too_large():
            self.note(f"can reach more than {MOST_PLACES:,} Python values", "pass it only what it needs")


_BYTES_PER_ENTRY = 256
"""Comparing one entry of a container takes about as long as comparing this much memory."""


def _holds_a_stand_in(value: Any) -> bool:
    parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return any(issubclass(type(part), RunTimeValue) for part in parts)


def _raises_to_the_user(frame: types.FrameType) -> bool:
    """Of a frame that is ending. `hasattr` and iteration get their answers from errors too."""
    code = frame.f_code
    if dis.opname[code.co_code[frame.f_lasti]].startswith("RETURN") or code.co_flags & inspect.CO_GENERATOR:
        return False
    is_ours = author_of(frame.f_globals) is Author.TRUSTED and not code.co_name.startswith(("__getattr", "__next"))
    caller = frame.f_back
    while is_ours and caller is not None and author_of(caller.f_globals) is Author.GUEST:
        caller = caller.f_back
    return is_ours and _is_for_the_user(caller)


def _is_for_the_user(frame: types.FrameType | None) -> bool:
    while frame is not None and (author := author_of(frame.f_globals)) is Author.STANDARD:
        frame = frame.f_back
    return author is Author.USER


def _line_of(frame: Any) -> Source:
    while frame.f_back is not None and author_of(frame.f_globals) is not Author.USER:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def watch(function: Callable[[], Any], *roots: Any) -> tuple[Any, Callable[[], bool]]:
    """What `function()` gives, and a test of whether it would give the same again. It starts from `roots`."""
    watcher = Watcher(lambda place: None, in_scope=False)
    result = watcher.run(roots, function)
    losses: list[Any] = watcher.effects[:1]
    names = Namespace(losses.append)
    tests = [f"  if not {test}: return False" for test in watcher.tests(names)]
    lines = ["def holds():", " try:", *tests, "  return not losses", " except Exception: return False"]
    names.values.update(losses=losses, held=names.held)
    return result, names.define(lines)
