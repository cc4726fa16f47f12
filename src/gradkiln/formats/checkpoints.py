"""`gk.save` and `gk.load`. Arrays go into a safetensors file, and the nesting around them into its metadata as JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gradkiln.core.basics import cast
from gradkiln.core.dtypes import can_hold
from gradkiln.core.node import constant, describe_type
from gradkiln.formats.storage import PathLike, check_version, read_safetensors, write_safetensors
from gradkiln.nn.module import Module
from gradkiln.tensors.operands import array_from, node_of
from gradkiln.tensors.tensor import Tensor, value_of, wrap
from gradkiln.tensors.writing import assign

FORMAT_VERSION = 1
GRAPH_VERSION_KEY = "gradkiln.graph_version"
_VERSION, _STRUCTURE = "gradkiln.checkpoint_version", "gradkiln.checkpoint"
_PLAIN = (type(None), bool, int, float, str)

Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]


def _accessors(value: Any) -> Accessors | None:
    """The methods that give and take an object's state, if it has them."""
    for getter, setter in (("state_dict", "load_state_dict"), ("get_state", "set_state")):
        if not isinstance(value, Tensor | type) and hasattr(value, getter) and hasattr(value, setter):
            return getattr(value, getter), getattr(value, setter)
    return None


def states_of(value: Any) -> Any:
    """The same nest with each module, optimiser, schedule or generator replaced by its state as it is now."""
    if (accessors := _accessors(value)) is not None:
        return states_of(accessors[0]())
    if isinstance(value, Mapping):
        return {key: states_of(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(states_of, value))
    return value


def _encode(value: Any, path: tuple[Any, ...], arrays: dict[str, np.ndarray]) -> Any:
    place = "/".join(map(str, path)) if path else "tensor"
    if isinstance(value, Tensor | np.ndarray):
        while place in arrays:  # As with the keys 1 and "1".
            place += "'"
        kind = "tensor" if isinstance(value, Tensor) else "array"
        arrays[place] = value_of("save", value) if isinstance(value, Tensor) else array_from(f"save: {place}", value)
        return {kind: place}
    if isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, (*_PLAIN, np.integer))]:
            raise TypeError(f"save: got the key {odd[0]!r:.60}; use strings or numbers as keys")
        return {"dict": [[_encode(key, path, {}), _encode(value[key], (*path, key), arrays)] for key in value]}
    if isinstance(value, list | tuple):
        return {type(value).__name__: [_encode(entry, (*path, index), arrays) for index, entry in enumerate(value)]}
    plain = (
        value.item()
        if isinstance(value, np.generic) and not isinstance(value, np.datetime64 | np.timedelta64)
        else value
    )
    if not isinstance(plain, _PLAIN):
        raise TypeError(
            f"save: cannot store the {type(value).__name__}{f' at {place!r}' if path else ''}; pass tensors, arrays, "
            "numbers, strings, objects with state_dict and load_state_dict, or lists, tuples and dicts of those"
        )
    return plain


def _decode(entry: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match entry:
        case {"tensor": name}:
            return wrap(constant(arrays[name]))
        case {"array": name}:
            return arrays[name].copy()
        case {"dict": pairs}:
            return {key: _decode(value, arrays) for key, value in pairs}
        case {"list": entries}:
            return [_decode(value, arrays) for value in entries]
        case {"tuple": entries}:
            return tuple(_decode(value, arrays) for value in entries)
    if not isinstance(entry, _PLAIN):
        raise ValueError(f"unknown entry {entry!r:.60}")
    return entry


def save(obj: Any, path: PathLike) -> None:
    """Write a tensor, a state dict or a whole checkpoint to a safetensors file, atomically.

    `obj` is any nest of dicts, lists and tuples that holds tensors, NumPy arrays, numbers, strings and None.
    A module, optimiser, schedule, generator or `gk.random` itself stands for its state. A module or a flat dict of
    tensors is stored under its own keys, so PyTorch's safetensors reads it.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save: got {type(path).__name__} as the path; call it as gk.save(obj, path)")
    arrays: dict[str, np.ndarray] = {}
    try:
        structure = json.dumps(_encode(states_of(obj), (), arrays))
    except RecursionError:
        raise ValueError("save: the object contains itself, or is nested hundreds deep; flatten it") from None
    # Hugging Face's loaders refuse metadata that does not name the layout of the weights, which is PyTorch's.
    write_safetensors("save", path, arrays, {"format": "pt", _VERSION: str(FORMAT_VERSION), _STRUCTURE: structure})


def load(path: PathLike, into: Any = None, *, widen: bool = True) -> Any:
    """Read what `gk.save` wrote, or the dict of tensors in any other safetensors file. No code in it is run.

    `into` is a module, optimiser, schedule, generator or tensor, or a nest of those laid out as when it was saved;
    it may leave keys out. Either all of them take their saved state or, with an error, none does.
    Tensors in float16 and bfloat16 come back as float32, unless `widen` is false.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"load: got {type(path).__name__} as the path; call it as gk.load(path, into=model)")
    name = os.fspath(path)
    arrays, metadata = read_safetensors("load", path, widen=widen)
    if GRAPH_VERSION_KEY in metadata:
        raise ValueError(f"load: {name} holds a graph; read it with gk.load_graph")
    if _VERSION not in metadata:
        loaded = {key: wrap(constant(array)) for key, array in arrays.items()}
    else:
        check_version("load", path, metadata[_VERSION], FORMAT_VERSION)
        try:
            loaded = _decode(json.loads(metadata[_STRUCTURE]), arrays)
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"load: {name} is damaged: its list of contents cannot be read ({error!r})") from None
    if into is not None:
        restore(f"load: {name}", into, loaded)
    return loaded


def _tensor_accessors(tensor: Tensor) -> Accessors:
    def take(value: Any) -> None:
        if not isinstance(value, Tensor | np.ndarray):
            raise ValueError(f"got a {type(value).__name__} for a tensor")
        if value.shape != tensor.shape or not can_hold(tensor.dtype, value.dtype):
            found, wanted = (describe_type(own.shape, own.dtype) for own in (value, tensor))
            raise ValueError(f"got {found} for a tensor of {wanted}")
        assign(tensor, cast(node_of("load", value), tensor.dtype))

    return lambda: wrap(constant(value_of("load", tensor).copy())), take


def _with_tied(place: str, module: Module, saved: dict[Any, Any]) -> dict[Any, Any]:
    """`saved` with each tied weight under all the names that it has in `module`, as other libraries store only one.

    The note that safetensors leaves of the others is no guide: it leaves the same for a slice of a weight.
    """
    ties: dict[int, list[str]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        ties.setdefault(id(tensor), []).append(name)
    whole = dict(saved)
    for names in ties.values():
        stored = [name for name in names if isinstance(saved.get(name), Tensor | np.ndarray)]
        for name in stored[1:]:
            if not np.array_equal(saved[name], saved[stored[0]], equal_nan=True):
                raise ValueError(
                    f"{place} has different values for {stored[0]!r} and {name!r}, which the model ties; "
                    "untie them, or delete one from the result of gk.load and use load_state_dict with strict=False"
                )
        if stored:
            whole |= {name: saved[stored[0]] for name in names if name not in saved}
    return whole


def _pair_up(place: str, target: Any, saved: Any) -> Iterator[tuple[str, Accessors, Any]]:
    accessors = _tensor_accessors(target) if isinstance(target, Tensor) else _accessors(target)
    if isinstance(target, Module) and isinstance(saved, dict):
        nested = [key for key, entry in saved.items() if isinstance(entry, dict)]
        if nested and not saved.keys() & target.state_dict().keys():
            raise ValueError(f"{place} holds the states {nested!r:.200}; say which, as in into={{'model': model}}")
        saved = _with_tied(place, target, saved)
    if accessors is not None:
        yield place, accessors, saved
    elif isinstance(target, Mapping):
        for key, entry in target.items():
            if not isinstance(saved, dict) or key not in saved:
                held = f"the keys {list(saved)!r:.200}" if isinstance(saved, dict) else f"a {type(saved).__name__}"
                raise ValueError(f"{place} has no {key!r}; it holds {held}")
            yield from _pair_up(f"{place}[{key!r}]", entry, saved[key])
    elif isinstance(target, list | tuple):
        if not isinstance(saved, list | tuple) or len(saved) != len(target):
            raise ValueError(f"{place} is not a list of {len(target)}; lay `into` out as when it was saved")
        for index, (entry, own) in enumerate(zip(target, saved)):
            yield from _pair_up(f"{place}[{index}]", entry, own)
    else:
        raise TypeError(f"{place} cannot be loaded into a {type(target).__name__}; read it from the result instead")


def restore(place: str, targets: Any, saved: Any) -> None:
    """Give each object in the nest `targets` its state from `saved`, or raise and leave all as they were."""
    pairs = list(_pair_up(place, targets, saved))
    before = [(take, give()) for _, (give, take), _ in pairs]
    try:
        for place, (_, take), state in pairs:  # noqa: B007
            take(state)
    except BaseException as error:
        for take, state in before:
            take(state)
        if isinstance(error, AttributeError | LookupError | RuntimeError | TypeError | ValueError):
            raise ValueError(f"{place} does not fit, so nothing was changed: {error}") from None
        raise
