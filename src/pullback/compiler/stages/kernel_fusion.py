"""Fusion of kernels with equal iteration domains, epilogue fusion and dead store elimination."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import TypeGuard

from pullback.compiler import tuning
from pullback.compiler.stages import ir, loop_transforms
from pullback.compiler.stages.ir import Block, Buffer, Contraction, Kernel, LoopKernel, Stage, Store
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import AffineExpr, Expr, IterVar, Load, Reduction, list_subexprs, walk


def fuse_kernels(block: Block, outputs: Collection[Buffer]) -> Block:
    """Return `block` with its kernels fused. `outputs` are its live-out buffers."""
    for stage in block:
        if isinstance(stage, ir.NestedStage):
            for inner, inner_outputs in zip(stage.get_blocks(), stage.get_block_outputs()):
                inner[:] = fuse_kernels(inner, inner_outputs)
    block = _eliminate_dead_stores(
        _fuse_loop_kernels(_eliminate_dead_stores(block, outputs)), outputs
    )
    return _fuse_epilogues(block, outputs)


def _eliminate_dead_stores(block: Block, outputs: Collection[Buffer]) -> Block:
    live, live_stages = set(outputs), []
    for stage in reversed(block):
        if isinstance(stage, Kernel):
            stores = tuple(store for store in stage.stores if store.buffer in live)
            if not stores:
                continue
            stage = stage if len(stores) == len(stage.stores) else replace(stage, stores=stores)
        live.update(stage.reads)
        live_stages.append(stage)
    return live_stages[::-1]


def _is_fusible(stage: Stage) -> TypeGuard[LoopKernel]:
    """Whether `stage` is a loop kernel whose iterations are independent and idempotent."""
    if (
        not isinstance(stage, LoopKernel)
        or stage.serial_axes
        or not set(stage.reads).isdisjoint(stage.writes)
    ):
        return False
    is_affine = all(index_ops.has_constant_strides(i) for x in stage.stores for i in x.indices)
    return is_affine and all(store.condition is scalar_ops.TRUE for store in stage.stores)


def _fuse_loop_kernels(block: Block) -> Block:
    """Fuse each loop kernel into an earlier one with equal extents that accesses a common
    buffer.
    """
    writers = Counter(buffer for stage in block for buffer in stage.writes)
    readers = Counter(buffer for stage in block for buffer in stage.reads)
    first_writer = {buffer: stage for stage in reversed(block) for buffer in stage.writes}

    def is_copy_before_update(stage: Stage) -> bool:
        """Whether `stage` is a copy that is then updated in place. Fusing it would prevent
        elision.
        """
        if not isinstance(stage, LoopKernel) or stage.get_copy_source() is None:
            return False
        return writers[stage.writes[0]] > 1 and first_writer[stage.writes[0]] is stage

    def can_schedule_first(stage: Stage) -> bool:
        return is_copy_before_update(stage) and (
            readers[stage.reads[0]],
            writers[stage.reads[0]],
        ) == (1, 0)

    scheduled: Block = []
    last_write: dict[Buffer, int] = {}
    accesses: dict[Buffer, list[int]] = {}
    for stage in sorted(block, key=can_schedule_first, reverse=True):
        position, used = len(scheduled), [*stage.reads, *stage.writes]
        if _is_fusible(stage) and not is_copy_before_update(stage):
            earliest = max(last_write.get(buffer, 0) for buffer in used)
            candidates = {
                n for buffer in used for n in accesses.get(buffer, ())[-4:] if n >= earliest
            }
            for candidate in sorted(candidates, reverse=True):
                if fused := _try_fuse_pair(scheduled[candidate], stage):
                    position, scheduled[candidate] = candidate, fused
                    break
            for buffer in used:
                if buffer.span > 1 or all(iter_var.extent == 1 for iter_var in stage.iter_vars):
                    accesses.setdefault(buffer, []).append(position)
        if position == len(scheduled):
            scheduled.append(stage)
        for buffer in stage.writes:
            last_write[buffer] = max(position, last_write.get(buffer, 0))
    return scheduled


def _try_fuse_pair(first: Stage, second: LoopKernel) -> LoopKernel | None:
    if (
        not isinstance(first, LoopKernel)
        or len(first.stores) + len(second.stores) > tuning.MAX_KERNEL_STORES
    ):
        return None
    first_vars, second_vars = (
        [c for c in kernel.iter_vars if c.extent > 1] for kernel in (first, second)
    )
    if [c.extent for c in first_vars] != [c.extent for c in second_vars]:
        return None
    if first_vars != second_vars:
        second = second.map_exprs(
            lambda roots: scalar_ops.substitute(
                roots, dict(zip(second_vars, index_ops.make_indices(first_vars)))
            )
        )
    stored_values = {store.buffer[store.indices]: store.value for store in first.stores}
    if any(load.array in first.writes and load not in stored_values for load in second.loads):
        return None
    if any(load in stored_values for load in second.loads):
        reduction_loads = ir.find_loads(
            x.body for x in walk(second.list_root_exprs()) if isinstance(x, Reduction)
        )
        if any(load in stored_values for load in reduction_loads) and any(
            isinstance(x, Reduction) for x in walk(first.list_root_exprs())
        ):
            return None  # Their reduction variables could collide.
        second = second.map_exprs(
            lambda roots: scalar_ops.rewrite(roots, lambda x: stored_values.get(x, x))
        )
    fused = LoopKernel(
        first.stores + second.stores, first.iter_vars, sources=first.sources | second.sources
    )
    expr_count = len(list_subexprs(tuple(fused.list_root_exprs())))
    return fused if expr_count <= tuning.MAX_KERNEL_EXPRS else None


def _fuse_epilogues(block: Block, outputs: Collection[Buffer]) -> Block:
    """Fuse into each contraction the only kernel that reads its result, which is then still in
    cache.
    """
    readers = Counter(buffer for stage in block for buffer in stage.reads)
    producers: dict[Buffer, int] = {}
    stages: list[Stage | None] = list(block)
    for position, stage in enumerate(block):
        if isinstance(stage, Contraction):
            if readers[stage.writes[0]] == 1 and stage.writes[0] not in outputs:
                producers[stage.writes[0]] = position
        elif _is_fusible(stage):
            for buffer in sorted(producers.keys() & set(stage.reads), key=lambda x: -producers[x]):
                contraction = block[producers[buffer]]
                assert isinstance(contraction, Contraction)
                if stores := _try_build_epilogue(stage, buffer):
                    sources = contraction.sources | stage.sources
                    stages[producers[buffer]], stages[position] = (
                        None,
                        replace(contraction, stores=stores, sources=sources),
                    )
                    break
    return [stage for stage in stages if stage is not None]


def _try_build_epilogue(kernel: LoopKernel, result: Buffer) -> tuple[Store, ...] | None:
    """Return the stores of `kernel` indexed like `result`, if it reads each element exactly
    once.
    """
    if any(isinstance(expr, Reduction) for expr in walk(kernel.list_root_exprs())):
        return None
    iter_vars, stores = loop_transforms.eliminate_divisions(kernel.iter_vars, kernel.stores)
    loads = [load for load in ir.find_loads(ir.list_store_exprs(stores)) if load.array is result]
    if len(loads) != 1:
        return None
    inverse: dict[IterVar, AffineExpr] = {}
    for index, result_var in zip(loads[0].indices, index_ops.make_iter_vars(result.shape)):
        match index:
            case AffineExpr([(IterVar() as kernel_var, 1)], 0) if (
                kernel_var.extent == result_var.extent and kernel_var not in inverse
            ):
                inverse[kernel_var] = result_var.index
            case AffineExpr([], 0) if result_var.extent == 1:
                pass
            case _:
                return None
    if inverse.keys() != set(iter_vars):
        return None

    def replace_with_accumulator(expr: Expr) -> Expr:
        return (
            ir.make_accumulator(result.dtype)
            if isinstance(expr, Load) and expr.array is result
            else expr
        )

    return ir.map_store_exprs(
        stores,
        lambda roots: scalar_ops.substitute(
            scalar_ops.rewrite(roots, replace_with_accumulator), inverse
        ),
    )
