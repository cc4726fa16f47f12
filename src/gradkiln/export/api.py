"""`gk.export_c`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gradkiln.core.context import context
from gradkiln.core.node import describe_type
from gradkiln.export.boundary import with_native_types
from gradkiln.export.capture import Call, capture
from gradkiln.export.header import header_text, init_prototype, prototype
from gradkiln.export.implementation import implementation_text
from gradkiln.export.layers import layers_of, naming_layers, table_of
from gradkiln.export.library import STATE_VERSION, STATE_VERSION_KEY, Library
from gradkiln.export.narrowing import without_doubles
from gradkiln.export.requests import Axes, compiled_request, requests_for
from gradkiln.export.self_test import record, self_test_text
from gradkiln.export.state_layout import size_of
from gradkiln.export.targets import variants_of
from gradkiln.export.text import Names
from gradkiln.export.weights import weights_file, with_weights_folded
from gradkiln.formats.ports import LoadedModule
from gradkiln.formats.storage import PathLike, check_version, read_safetensors, write_atomically
from gradkiln.graph.capture import plain_call
from gradkiln.tensors.tensor import Tensor

__all__ = ["Export", "export_c"]

_MOST_CONSTANTS = 50_000_000  # About 750 MB of C.

# An export's header would hide the one of the same name from a compiler that searches its folder.
_SYSTEM_HEADERS = (
    "ctype",
    "features",
    "limits",
    "math",
    "stddef",
    "stdint",
    "stdio",
    "stdlib",
    "string",
    "strings",
    "time",
)


class Export:
    """What `export_c` wrote: its `files`, the `prefix` of its symbols, and the bytes that the caller must provide.

    `constant_bytes` are what stays in flash, besides the code. `layers` has (name, flash_bytes, ram_bytes) for each.
    """

    def __init__(self, library: Library, files: list[Path]) -> None:
        self.files = files
        self.prefix = library.prefix
        self.workspace_bytes = library.workspace_bytes
        self.state_bytes = library.state_bytes
        self.constant_bytes = sum(array.nbytes for array in library.constants)
        self.layers = layers_of([entry.compiled[0].program for entry in library.entries], library.constant_of)
        self.prototypes = [init_prototype(library)] * bool(library.state)
        self.prototypes += [prototype(library, entry) for entry in library.entries]
        self._state = library.state
        self._layouts = {size_of(layout): layout for layout in library.state_layouts}
        self._names = {own.name for own in library.state if own.put_back is not None}

    def load_state(self, source: PathLike | bytes) -> None:
        """Give the exported parameters, optimisers and generators the state that a C program reached.

        `source` is the file that the program wrote (the state header, then the state), or the state's bytes alone.
        Either everything takes its value or, with an error, nothing does.
        """
        if not self._state:
            raise ValueError("load_state: this export has no state, as none of its functions changes a tensor")
        arrays = self._unpack(bytes(source)) if not isinstance(source, str | os.PathLike) else self._read(source)
        for variable in self._state:
            if variable.put_back is not None:
                variable.put_back(arrays[variable.name].copy())

    def _unpack(self, content: bytes) -> dict[str, np.ndarray]:
        if len(content) not in self._layouts:
            raise ValueError(
                f"load_state: got {len(content):,} bytes, but this export's state has {self.state_bytes:,}; pass the "
                f"bytes of one {self.prefix}_state, or the path of a file that starts with {self.prefix}_state_header"
            )
        arrays, start = {}, 0
        for variable in self._layouts[len(content)]:
            value = variable.value
            arrays[variable.name] = np.frombuffer(content, value.dtype, value.size, start).reshape(value.shape)
            start += value.nbytes
        return arrays

    def _read(self, path: PathLike) -> dict[str, np.ndarray]:
        if os.path.isfile(path) and os.path.getsize(path) in self._layouts:
            return self._unpack(Path(path).read_bytes())
        arrays, metadata = read_safetensors("load_state", path)
        check_version("load_state", path, metadata.get(STATE_VERSION_KEY, STATE_VERSION), STATE_VERSION)
        # Python holds each number as a float, whichever type the C had for it. The padding depends on those types.
        numbers = {own.name for own in self._state if own.is_number}
        wanted, found = (
            {
                name: "a number" if name in numbers and not array.ndim else describe_type(array.shape, array.dtype)
                for name, array in named.items()
                if not (name.startswith("padding") and name not in self._names)
            }
            for named in ({own.name: own.value for own in self._state}, arrays)
        )
        if odd := [name for name in wanted | found if wanted.get(name) != found.get(name)]:
            raise ValueError(
                f"load_state: {os.fspath(path)} has {found.get(odd[0], 'nothing')} as {odd[0]!r}, and this export has "
                f"{wanted.get(odd[0], 'nothing')}; it is another export's state, which gk.load reads as a dict"
            )
        return arrays

    def __repr__(self) -> str:
        files = [f"{file} ({file.stat().st_size:,} bytes)" if file.exists() else str(file) for file in self.files]
        memory = f"workspace: {self.workspace_bytes:,} bytes; state: {self.state_bytes:,} bytes"
        memory += f"; constants: {self.constant_bytes:,} bytes"
        return "\n".join([*files, *table_of(self.layers), memory, *[f"{line};" for line in self.prototypes]])


def _calls(
    functions: Any, examples: tuple[Any, ...], axes: Axes | None, most: Mapping[str, int] | None
) -> dict[str, Call]:
    if not isinstance(functions, Mapping):
        functions = {"run": (functions, *examples)}
    elif examples or not functions:
        raise TypeError(
            'export_c: give several functions as {"train": (step, images, labels), "predict": (model, image)}, '
            "each with its own example arguments"
        )
    calls = {}
    for name, entry in functions.items():
        function, *arguments = entry if isinstance(entry, tuple | list) and entry else (entry,)
        if not isinstance(name, str) or not callable(function) or isinstance(function, Tensor | type):
            raise TypeError(
                f"export_c: got {type(function).__name__} as the function {name!r}; pass a function or a module "
                "(for a graph, its `function(inputs, outputs)`), and name it with a string"
            )
        request = compiled_request(function)
        function, positional, keywords = plain_call(function, tuple(arguments), {})
        if keywords:
            raise TypeError(f"export_c: {name!r} was last called with keywords; pass example arguments by position")
        calls[name] = Call(function, positional, request)
        if isinstance(function, LoadedModule) and isinstance(axes, Mapping):
            aliases = {port.name: f"input{place}" for place, port in enumerate(function.inputs)}
            axes = {aliases.get(key, key): own for key, own in axes.items()}
    requests = requests_for(calls, axes, most)
    return {name: call._replace(request=requests[name]) for name, call in calls.items()}


def export_c(
    function: Any,
    /,
    *example_arguments: Any,
    path: PathLike,
    name: str = "model",
    weights: str = "const",
    self_test: bool = False,
    target: str = "host",
    dynamic_axes: Axes | None = None,
    max_sizes: Mapping[str, int] | None = None,
) -> Export:
    """Write a function or module, as `jit` would compile it for these arguments, to `name.c` and `name.h` in `path`.

    Several functions that share their tensors go in a dict, as in {"train": (step, x, y), "predict": (model, x)}.
    What any of them changes becomes a state structure that the C caller owns. The other tensors are const arrays, or
    with `weights="file"` lie in `name.weights`. `self_test` adds `name_self_test.c`, which checks the C against
    values computed now. `target` is the widest processor that the loops are shaped for: "host", "avx512", "avx2",
    "sse", "neon", "wasm" or "scalar". The C compiler's flags choose between it and the narrower ones.
    `dynamic_axes`, such as `{"x": {0: "batch"}}`, names the axes whose sizes become arguments of the C function, and
    `max_sizes` gives the maximum of each. By default they are what a compiled function was given.
    """
    if context.scope is not None:
        raise RuntimeError("export_c: called while a function is being traced; call it outside jit and graphs")
    if not isinstance(name, str):
        raise TypeError(f"export_c: got name={name!r:.60}; pass a string")
    if weights not in ("const", "file"):
        raise ValueError(f'export_c: got weights={weights!r:.60}; choose "const" or "file"')
    folder, separate = Path(path), weights == "file"
    variants = variants_of(target, separate)
    if folder.suffix in (".c", ".h") and not folder.is_dir():
        raise ValueError(f"export_c: got path={os.fspath(path)!r}; pass the folder as path, and name={folder.stem!r}")

    with naming_layers():
        functions, state = capture(_calls(function, example_arguments, dynamic_axes, max_sizes), separate)
    functions = with_native_types(functions)
    functions = with_weights_folded(functions) if separate else functions
    originals = {variable: variable.value for own in functions for variable in own.inputs}
    prefix = Names(_SYSTEM_HEADERS).new(name, "model")
    library = Library(prefix, without_doubles(functions, variants[0].tuning), state, variants, separate)
    if not library.separate_weights and (count := sum(array.size for array in library.constants)) > _MOST_CONSTANTS:
        raise ValueError(
            f'export_c: got {count:,} weights, and a C file may hold {_MOST_CONSTANTS:,}; pass weights="file"'
        )
    contents = {
        f"{prefix}.c": implementation_text(library, name).encode(),
        f"{prefix}.h": header_text(library, name).encode(),
    }
    if library.separate_weights:
        contents[f"{prefix}.weights"] = weights_file(library.stamp, library.constants)
    if self_test:
        contents[f"{prefix}_self_test.c"] = self_test_text(library, record(functions, originals)).encode()

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise type(error)(f"export_c: cannot make the folder {folder}: {error.strerror}; pass another path") from None
    for file, content in contents.items():
        write_atomically("export_c", folder / file, content)
    return Export(library, [folder / file for file in contents])
