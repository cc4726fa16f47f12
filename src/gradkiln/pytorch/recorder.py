"""Each ATen operation runs in PyTorch, as it would without `jit`, and its rule adds it to the trace."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gradkiln.core.basics import reshape, zeros
from gradkiln.core.context import context, pristine, setting, user_source
from gradkiln.core.dim import UndecidableError, exposed, has_dims
from gradkiln.core.node import Node, constant, scalar
from gradkiln.functions import reductions
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.pytorch import private
from gradkiln.pytorch.arrays import array_of, dtype_of, from_array, geometry_of
from gradkiln.pytorch.draws import Streams
from gradkiln.pytorch.halves import HALVES, NEED_FLOAT32, computed_in, widened
from gradkiln.pytorch.ledger import Ledger
from gradkiln.pytorch.memory import View
from gradkiln.pytorch.operators.table import Real
from gradkiln.pytorch.schemas import Operation, describe
from gradkiln.pytorch.sizes import Sized, real_of, size_of
from gradkiln.pytorch.sparse import Sparse
from gradkiln.staging.stand_ins.base import as_tensor, concrete, is_stand_in, mapped, shadow
from gradkiln.tensors.rows import Rows
from gradkiln.tensors.tensor import Tensor, read, wrap

_CONSTANTS = ("lift_fresh", "lift_fresh_copy")


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from tensors_in(part)


def _zeros_like(tensor: torch.Tensor) -> Node:
    return zeros(tuple(tensor.shape), dtype_of(tensor.dtype))


def _is_about_shapes(arguments: Any, keywords: Any) -> bool:
    """Forward-mode derivatives work out shapes on the meta device, where tensors have no values."""
    is_meta = getattr(keywords.get("device"), "type", "") == "meta" or any(own.is_meta for own in tensors_in(arguments))
    return is_meta and not _has_sizes(arguments)


def _has_sizes(value: Any) -> bool:
    return any(map(_has_sizes, value)) if isinstance(value, list | tuple) else isinstance(value, Sized | torch.SymInt)


class Recorder:
    def __init__(self, ledger: Ledger, streams: Streams) -> None:
        self.ledger, self.streams, self.tracer = ledger, streams, ledger.tracer
        self.mode, self.sparse = private.Operations(self._handle), Sparse(ledger)
        # The name, arguments and keywords of a call in which this call's floats have taken the places of stand-ins.
        self.substitutes: tuple[str, Any, Any] | None = None
        self._decomposing: set[Operation] = set()

    def _handle(self, operation: Any, arguments: Any, keywords: Any) -> Any:
        if not self.tracer.inputs.is_running():
            return operation(*arguments, **keywords)
        return self.tracer.watcher.unwatched(self._record, operation, arguments, keywords)

    def _record(self, overload: Any, arguments: Any, keywords: Any) -> Any:
        operation = describe(overload)
        if operation is None:
            self.ledger.refuse(f"PyTorch's operation {overload} cannot be compiled")
        if operation.is_passive or _is_about_shapes(arguments, keywords):
            return overload(*arguments, **keywords)
        if operation.name in ("size", "stride", "numel"):  # Only a tensor of run-time sizes is asked in this way.
            raise UndecidableError("one of PyTorch's functions takes a size as a number")
        if operation.composition is not None:
            with self.mode:
                return operation.composition(*operation.bind(arguments, keywords).values())
        if operation.is_composite:
            with self.mode:
                return private.call_composite(overload, arguments, keywords)
        if operation.name == "_conj" and type(arguments[0]) is complex:  # The derivative of `x * 1j` asks for it.
            with self.mode:
                return overload(torch.scalar_tensor(arguments[0], dtype=torch.complex128))
        if operation.name in _CONSTANTS:
            self.ledger.adopt_constant(arguments[0])
        with setting(origin=types.SimpleNamespace(source=user_source())):
            named = operation.bind(arguments, keywords)
            if operation.name == private.MAKES_SPARSE or any(own.is_sparse for own in tensors_in([*named.values()])):
                return self._of_sparse(operation, named, lambda: overload(*arguments, **keywords))
            for tensor in tensors_in([named[name] for name in named if name not in operation.written]):
                if not private.is_all_zeros(tensor):
                    self.ledger.touch(tensor, may_be_a_copy=True)

            def run() -> Any:
                return overload(*real_of(arguments), **{name: real_of(own) for name, own in keywords.items()})

            if operation.gives_a_view:
                return self._view(operation, named, run)
            if not operation.takes_complex:
                self._require_real(operation, named)
            if operation.stem in NEED_FLOAT32 and any(own.dtype in HALVES for own in tensors_in([*named.values()])):
                self.ledger.refuse(f"{operation.title} cannot be compiled in half precision; use float32")
            if operation.written:
                return self._mutate(operation, self._with_stand_ins(operation, named), run)
            return self._compute(operation, self._with_stand_ins(operation, named), run)

    def _of_sparse(self, operation: Operation, named: dict[str, Any], run: Any) -> Any:
        named = self._with_stand_ins(operation, named)
        if is_stand_in(factor := named.get("alpha", 1)):
            named["alpha"] = self.ledger.made(np.asarray(shadow(factor)), factor.node())
        with self.mode:
            found = self.sparse.operate(operation.name, mapped(concrete, named), run)
        if found is NotImplemented:
            self.ledger.refuse(f"{operation.title} cannot be compiled for these sparse tensors; use to_dense()")
        return found

    def _require_real(self, operation: Operation, named: dict[str, Any]) -> None:
        types = [own.dtype for own in tensors_in([*named.values()])] + [named.get("dtype") or torch.float32]
        if any(type(own) is complex for own in named.values()) or any(getattr(own, "is_complex", 0) for own in types):
            self.ledger.refuse(f"{operation.title} cannot be compiled for complex numbers; use .real and .imag")

    def _with_stand_ins(self, operation: Operation, named: dict[str, Any]) -> dict[str, Any]:
        if self.substitutes is None or self.substitutes[0] != operation.name:
            return named
        (_, arguments, keywords), self.substitutes = self.substitutes, None

        def merged(given: Any, found: Any) -> Any:
            if isinstance(given, list | tuple) and isinstance(found, list) and len(given) == len(found):
                return list(map(merged, given, found))
            if is_stand_in(given) and type(found) is float and repr(found) == repr(shadow(given)):
                return given
            mapped(concrete, given)
            return found

        given = dict(zip(named, arguments)) | keywords
        found = {name: merged(own, named.get(name)) for name, own in given.items()}
        return {name: found.get(name, own) for name, own in named.items()}

    def _operand(self, value: Any) -> Any:
        """An argument as a rule takes it."""
        if isinstance(value, torch.Tensor):
            return wrap(widened(self.ledger.node_of(value)))
        if isinstance(value, list | tuple):
            return list(map(self._operand, value))
        if isinstance(value, torch.dtype):
            return computed_in(value)
        if isinstance(value, torch.SymBool):
            return bool(value)
        return as_tensor(value) if is_stand_in(value) else exposed(size_of(value))

    def _view(self, operation: Operation, named: dict[str, Any], run: Any) -> Any:
        base, *others = named.values()
        if operation.view_rule is None:
            self.ledger.refuse(f"PyTorch's operation {operation.title} cannot be compiled")
        is_sized = _has_sizes([base, *others])
        if private.is_all_zeros(base):
            return run()
        if operation.name == "resize_":
            return self._resize(base, run)
        parent = self.ledger.view_of(base)
        shape = tuple(map(size_of, base.shape))
        if operation.written and is_sized:
            raise UndecidableError(f"it changes a shape in place, with {operation.name}")
        found = run()
        if operation.name in ("as_strided", "as_strided_") or (operation.name == "view" and found.dtype != base.dtype):
            if is_sized:
                raise UndecidableError("it takes a view by its strides")
            return self.ledger.adopt_view(found, parent.memory.view_at(found), is_sized=False)
        steps = operation.view_rule(shape, *[self._operand(own) for own in others])
        views = [View(parent.memory, parent, own) for own in (steps if isinstance(steps, list) else [steps])]
        made = [self.ledger.adopt_view(*pair, is_sized=is_sized) for pair in zip(tensors_in(found), views, strict=True)]
        return made if isinstance(found, list | tuple) else made[0]

    def _resize(self, tensor: torch.Tensor, run: Any) -> Any:
        memory, before = self.ledger.touch(tensor), geometry_of(tensor)
        is_empty = not tensor.untyped_storage().nbytes()
        found = run()
        if geometry_of(found) != before and is_empty:
            self._adopt_anew(found, _zeros_like(found))
        elif geometry_of(found) != before:
            memory.view_at(found)
        return found

    def _adopt_anew(self, tensor: torch.Tensor, node: Node) -> None:
        """PyTorch has resized it to take a result."""
        if self.ledger.touch(tensor).outside is not None:
            self.ledger.note("resizes a tensor from outside")
        self.ledger.adopt(tensor, node)

    def _compute(self, operation: Operation, named: dict[str, Any], run: Any) -> Any:
        if operation.rule is None and operation.is_random:
            return self._decomposed(operation, named)
        if operation.rule is not None and operation.rule.writes:
            return self._mutate(operation, named, run)
        found = self._without_drawing(operation, named, run)
        if operation.name == "_local_scalar_dense":
            return self._number(named["self"], found)
        values = self._values(operation, named, found)
        made = self._adopted(found, values, operation)
        if operation.name == "empty":
            self.ledger.leave_blank(made)
        return made

    def _without_drawing(self, operation: Operation, named: dict[str, Any], run: Any) -> Any:
        """PyTorch's own draw only checks the arguments."""
        if not operation.is_random:
            return run()
        if context.scope is not self.tracer.scope:
            self.ledger.refuse_in_a_body("PyTorch draws random numbers", "draw them outside, or with gk.random")
        generator = self.streams.of(named.get("generator")).generator
        before = generator.get_state()
        try:
            return run()
        finally:
            generator.set_state(before)

    def _adopted(self, found: Any, values: Any, operation: Operation) -> Any:
        if isinstance(found, list | tuple):
            return type(found)(self._adopted(own, value, operation) for own, value in zip(found, values, strict=True))
        if isinstance(values, Rows):
            indices, rows = private.sparse_parts(found)
            indices, rows = map(self.ledger.adopt, (indices[0].clone(), rows.clone()), values[:2])
            return self.sparse.made(indices, rows, found.shape)
        if isinstance(found, torch.Tensor):
            made = self.ledger.adopt(found, _zeros_like(found) if values is None else read(values))
            if values is None and found.numel():
                self.ledger.touch(made).withheld_by = operation.title
            return made
        if isinstance(values, Tensor) and found is not None:
            return self._pinned(read(values), found, operation.name)
        return found

    def _number(self, tensor: torch.Tensor, found: Any) -> Any:
        """C++ needs the value, to go on with."""
        if isinstance(found, float | complex):
            self.ledger.note("needs a tensor's value in Python", "return the tensor and read it outside")
            return found
        return self._pinned(reshape(self.ledger.node_of(tensor), ()), found, "an integer")

    def _pinned(self, node: Node, found: Any, what: str) -> Any:
        if node.value is not None:
            return found
        if isinstance(found, bool):
            return self.tracer.branches.decide(node, found)
        self.tracer.branches.pin(equal(node, scalar(found, node.dtype)), what)
        return found

    def _values(self, operation: Operation, named: dict[str, Any], found: Any) -> Any:
        """The results as our tensors, nested as PyTorch's are."""
        rule = operation.rule
        if rule is None:
            return self._operand(self._decomposed(operation, named))
        if operation.name.startswith("_foreach"):
            return [self._apply(operation, own, None) for own in _each(named)]
        return self._apply(operation, named, found)

    def _apply(self, operation: Operation, named: dict[str, Any], found: Any) -> Any:
        rule = operation.rule
        extras: dict[str, Any] = {}
        assert rule is not None
        if operation.name.endswith("_backward"):
            named = {name: None if self._is_withheld(own) else own for name, own in named.items()}
        if "count" in rule.extras:  # What the operation writes has its new values by now.
            operands = tensors_in([own for name, own in named.items() if name not in operation.written])
            extras["count"] = functools.partial(self._count, [*operands])
        if "real" in rule.extras:
            extras["real"] = Real({name: real_of(own) for name, own in named.items()}, found)
        if "generator" not in rule.extras:
            return operation.call(named, self._operand, extras)
        traced, known = self.streams.of(named.get("generator")).draw()
        values = operation.call(named, self._operand, extras | {"generator": traced})
        with pristine():
            drawn = operation.call(named, _known_operand, extras | {"generator": known})
        for real, own in zip(tensors_in(found), drawn if isinstance(drawn, list | tuple) else [drawn]):
            real.detach().copy_(from_array(np.array(own._node.value)))
        return values

    def _is_withheld(self, value: Any) -> bool:
        memory = self.ledger.known_memory(value) if type(value) is torch.Tensor else None
        return memory is not None and memory.withheld_by is not None

    def _count(self, operands: list[torch.Tensor], counts: Tensor) -> int:
        known = self.tracer.branches.known
        for operand in operands:
            known[self.ledger.node_of(operand)] = constant(self.ledger.value_of(operand))
        node = read(reductions.sum(counts))
        value = self.tracer.branches.evaluate(node)
        assert value is not None
        return self._pinned(node, int(value), "a shape")

    def _decomposed(self, operation: Operation, named: dict[str, Any]) -> Any:
        # A decomposition may end in a primitive that is defined by the operation itself.
        if operation.decomposition is not None and operation not in self._decomposing:
            self._decomposing.add(operation)
            try:
                with self.mode:
                    found = operation.decompose({name: mapped(concrete, own) for name, own in named.items()})
            finally:
                self._decomposing.remove(operation)
            if found is not NotImplemented:
                return found
        self.ledger.refuse(f"PyTorch's operation {operation.title} cannot be compiled")

    def _mutate(self, operation: Operation, named: dict[str, Any], run: Any) -> Any:
        ledger, rule = self.ledger, operation.rule
        names = operation.written if rule is None else (*operation.written, *rule.writes)
        targets = [*tensors_in([named[name] for name in dict.fromkeys(names)])]
        for target in targets:
            ledger.before_writing(target)
        if rule is not None and rule.writes:
            return self._apply_writing(operation, named, targets, run)
        shapes = [real_of(target).shape for target in targets]
        # A decomposition computes, so it must come while the operands have their old values.
        made = self._decomposed(operation, named) if rule is None else None
        found = self._without_drawing(operation, named, run)
        if operation.name.startswith("_foreach") and rule is not None:
            values: Any = (self._apply(operation, own, None) for own in _each(named))
        elif rule is None:
            values = self._operand([*tensors_in(made)])
            for target, own in zip(targets, tensors_in(made)) if operation.is_random else ():
                real_of(target).detach().copy_(real_of(own))
        else:
            values = self._apply(operation, named, found)
            values = values if isinstance(values, list | tuple) else [values]
        return self._fill(targets, shapes, values, found)

    def _fill(self, targets: list[Any], shapes: list[Any], values: Any, found: Any) -> Any:
        """`shapes` are those of the targets before PyTorch wrote to them."""
        for target, shape, value in zip(targets, shapes, values, strict=True):
            value = wrap(_zeros_like(real_of(target))) if value is None else value
            if real_of(target).shape == shape:
                self.ledger.write(target, read(value))
            elif has_dims(value.shape):
                raise UndecidableError("it resizes a tensor to take a result")
            else:
                self._adopt_anew(target, read(value))
        return found if found is None else targets[0] if isinstance(found, torch.Tensor) else tuple(targets)

    def _apply_writing(self, operation: Operation, named: dict[str, Any], targets: list[Any], run: Any) -> Any:
        """The rule assigns to its operands."""
        outs = [named[name] for name in operation.outs]
        shapes = [real_of(own).shape for own in outs]
        targets = [target for target in targets if not any(target is own for own in outs)]
        found, handles = run(), {id(target): self._operand(target) for target in targets}
        before = {key: read(handle) for key, handle in handles.items()}

        def operand(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(operand, value))
            return handles[id(value)] if id(value) in handles else self._operand(value)

        values = operation.call(named, operand, {})
        for target in targets:
            if (node := read(handles[id(target)])) is not before[id(target)]:
                self.ledger.write(target, node)
        return self._fill(outs, shapes, values, found) if outs else self._adopted(found, values, operation)


def _each(named: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The arguments for each tensor of a `_foreach` operation."""
    count = len(next(own for own in named.values() if isinstance(own, list)))
    for position in range(count):
        yield {
            name: own[position] if isinstance(own, list) or name == "scalars" else own for name, own in named.items()
        }


def _known_operand(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_known_operand, value))
    value = shadow(real_of(value))
    if isinstance(value, torch.Tensor):
        return wrap(widened(constant(array_of(value.detach().clone()))))
    return computed_in(value) if isinstance(value, torch.dtype) else value
