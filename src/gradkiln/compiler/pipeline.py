"""The passes, in order, for every back end. Each one's result, a `Body` or a `Program`, can be printed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.ir.statements import Product, Statement, all_blocks
from gradkiln.compiler.ir.verify import verify
from gradkiln.compiler.lowering.rules import lower
from gradkiln.compiler.matmul.tiling import tile_products
from gradkiln.compiler.rewrites.attention import definition_for_the_cpu
from gradkiln.compiler.rewrites.blocked_linalg import block_triangles
from gradkiln.compiler.rewrites.direct_windows import slide_directly
from gradkiln.compiler.rewrites.lanes import run_in_lanes
from gradkiln.compiler.rewrites.loop_motion import inline_constants, merge_and_prune, move_products
from gradkiln.compiler.rewrites.native_types import in_native_types
from gradkiln.compiler.rewrites.push_slices import push_slices
from gradkiln.compiler.rewrites.simplify import decompose, simplify
from gradkiln.compiler.rewrites.split_reductions import split_reductions
from gradkiln.compiler.rewrites.stencils import split_stencils
from gradkiln.compiler.rewrites.winograd import use_winograd
from gradkiln.compiler.schedule.annotations import add_polling, mark_cold_kernels
from gradkiln.compiler.schedule.fusion import fuse
from gradkiln.compiler.schedule.in_place import work_in_place
from gradkiln.compiler.schedule.limits import limit_loops
from gradkiln.compiler.schedule.memory import plan_memory
from gradkiln.compiler.schedule.parallel.replicate import replicate_packing
from gradkiln.compiler.schedule.parallel.tasks import divide_into_tasks
from gradkiln.compiler.schedule.wide_masks import widen_masks
from gradkiln.compiler.target import Target
from gradkiln.compiler.tuning import TUNING, Tuning
from gradkiln.core.body import Body, map_bodies, reapply, transform
from gradkiln.core.context import pristine
from gradkiln.primitives.control.loops import SCAN

PASSES = (
    add_polling,
    limit_loops,
    fuse,
    widen_masks,
    work_in_place,
    divide_into_tasks,
    replicate_packing,
    tile_products,
    mark_cold_kernels,
    plan_memory,
)
_ON_GPU = (fuse, plan_memory)

verifies_each_pass = False
"""Tests set this, so that a failure names its pass. The finished program is always verified."""

Offload = Callable[[Product], Statement | None]
"""The call of a library that does a product, if there is one for it."""


def _inside(body: Body, function: Callable[[Body], Body]) -> Body:
    """Apply a pass to the bodies of loops and branches."""
    if not any("bodies" in node.params for node in body.steps):
        return body
    return transform(body, lambda node, inputs: reapply(node, inputs, map_bodies(node.params, function)))


def _has_scans(body: Body) -> bool:
    return any(node.primitive is SCAN for node in body.steps)


def _merge_loops(body: Body) -> Body:
    """From the outside in, since two scans differ once those inside them are pruned to different results."""
    return _inside(merge_and_prune(body) if _has_scans(body) else body, _merge_loops)


def _restructure(body: Body, tuning: Tuning) -> Body:
    body = simplify(_inside(body, partial(_restructure, tuning=tuning)), tuning)
    if _has_scans(body):
        body = move_products(merge_and_prune(body), tuning)
        for _ in range(2):  # Pruning a reverse scan frees what the forward one saved for it.
            body = merge_and_prune(body)
    return body


def _shape_for_kernels(body: Body, tuning: Tuning) -> Body:
    body = _inside(inline_constants(block_triangles(body, tuning)), partial(_shape_for_kernels, tuning=tuning))
    # Stencils come last, or their slices would be pushed through all the arithmetic before them.
    for rewrite in (push_slices, slide_directly, use_winograd, split_reductions, push_slices, split_stencils, simplify):
        body = rewrite(body, tuning)
    return body


def optimize(body: Body, tuning: Tuning = TUNING) -> Body:
    """The passes on the graph."""
    with pristine(recording=0):
        body = in_native_types(decompose(body, definition_for_the_cpu))
        body = simplify(body, tuning) if _has_scans(body) else body  # Equal loops must have the same operands.
        return _shape_for_kernels(_restructure(run_in_lanes(_merge_loops(body), tuning), tuning), tuning)


def compile_body(body: Body, updates: Mapping[int, int], target: Target, offload: Offload | None = None) -> Program:
    """`updates` maps an output to the input that it overwrites."""
    if target.is_gpu:
        with pristine(recording=0):
            body = decompose(body)
    program = lower(optimize(body, target.tuning), updates, target)
    if offload is not None:
        for block in all_blocks(program.statements):
            block[:] = [(isinstance(statement, Product) and offload(statement)) or statement for statement in block]
    return scheduled(program)


def scheduled(program: Program) -> Program:
    """A lowered program after the passes, which change it in place."""
    last = "lower"
    for schedule in PASSES:
        if schedule in _ON_GPU or not program.target.is_gpu:
            if verifies_each_pass:
                verify(program, last)
            schedule(program)
            last = schedule.__name__
    verify(program, last if verifies_each_pass else "compiling")
    return program
