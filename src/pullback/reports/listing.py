"""Describe stages as text: their titles, their schedules, and a listing of the whole program."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

from pullback.backends.cpu.codegen import loop_scheduler
from pullback.backends.cpu.contraction.lowering import TiledContraction
from pullback.compiler.stages import ir
from pullback.core import dtypes
from pullback.core.source_info import Source
from pullback.core.types import format_shape
from pullback.expr import scalar_ops
from pullback.expr.nodes import (
    AffineExpr,
    Apply,
    Clamp,
    Expr,
    FloorDiv,
    FloorMod,
    IterVar,
    Load,
    Reduction,
    walk,
)
from pullback.loops.target import Target
from pullback.reports.tables import format_count

_MAX_EXPR_CHARACTERS = 60
"""A longer expression is assigned to a temporary on its own line."""


def format_title(stage: ir.Stage) -> str:
    """Return a title such as "contraction → f32[128,64]"."""
    match stage:
        case ir.Loop():
            return f"loop carrying {_format_types([current for current, _ in stage.carried])}"
        case ir.Branch():
            return f"branch with {len(stage.branches)} cases"
        case ir.Tiling():
            kind = format_count(stage.tile_count, "tile")
        case ir.HostCall(callback) if callback.message:
            kind = f"{stage.primitive.name} between processes"
        case ir.HostCall():
            kind = f"{stage.primitive.name} in Python"
        case ir.LapackCall():
            kind = f"{stage.primitive.name} in LAPACK"
        case TiledContraction():
            kind = "contraction"
        case ir.SparseMatvecKernel():
            kind = "sparse product"
        case ir.PrefixScan():
            kind = f"cumulative {stage.op}"
        case ir.LoopKernel() if stage.serial_axes:
            kind = "scatter"
        case ir.LoopKernel() if stage.get_copy_source():
            kind = "copy"
        case ir.Kernel() if any(isinstance(x, Reduction) for x in walk(stage.list_root_exprs())):
            kind = "reduction"
        case _:
            kind = "elementwise"
    return f"{kind} → {_format_types(stage.writes)}" if stage.writes else kind


def describe_schedule(stage: ir.Stage, target: Target) -> str:
    """Describe the loops, vectorization and tiling of `stage`."""
    match stage:
        case TiledContraction(nest=nest, schedule=plan):
            loops = nest.spatial_axes + nest.reduction_axes
            tile = _format_sizes(
                plan.get_tile_extent(c) for c in nest.spatial_axes if plan.get_tile_extent(c) > 1
            )
            packed = [side for side, packs in zip(("left", "right"), plan.packed) if packs]
            parts = [
                f"spatial {_format_sizes(c.extent for c in nest.spatial_axes)}",
                f"reduction {_format_sizes(c.extent for c in nest.reduction_axes)}",
                f"{plan.width} lanes along "
                f"a {'reduction' if plan.vector_axis in nest.reduction_axes else 'spatial'} axis",
                f"register tile {tile}",
                f"blocks {_format_sizes(plan.blocks[c] for c in loops)}",
                f"packs {' and '.join(packed)}" if packed else "",
                f"streams {('left', 'right')[plan.stream.side]}" if plan.stream else "",
                f"split-K {plan.splits}" if plan.splits > 1 else "",
            ]
            return ", ".join(filter(None, parts))
        case ir.LoopKernel():
            nests = loop_scheduler.schedule_kernel(stage, target)
            main = max(nests, key=lambda nest: nest.cycles)
            reductions = dict.fromkeys(
                f"{x.op} over {_format_sizes(c.extent for c in x.iter_vars)}"
                for x in walk(stage.list_root_exprs())
                if isinstance(x, Reduction)
            )
            lanes = [f"{main.width} lanes"] if main.width > 1 else []
            transposes = [f"transposes {main.height} rows at once"] if main.height > 1 else []
            partitions = [format_count(len(nests) - 1, "more partition")] if len(nests) > 1 else []
            extents = _format_sizes(c.extent for c in main.iter_vars)
            return ", ".join([f"loops {extents}", *lanes, *transposes, *reductions, *partitions])
        case ir.PrefixScan():
            return (
                f"loops {_format_sizes(c.extent for c in stage.iter_vars)}, along "
                f"{stage.scan_axis.extent}"
            )
        case ir.Tiling():
            return "parallel over tiles" if stage.parallel else "serial over tiles"
    return ""


def list_sources(stage: ir.Stage, caller: Source | None) -> list[Source]:
    """Return the distinct user source lines of `stage`, in order."""
    locations: list[Source | None] = (
        [stage.source] if isinstance(stage, ir.HostCall | ir.LapackCall) else []
    )
    locations += stage.sources if isinstance(stage, ir.Kernel) else ()
    if len(locations) > 1:  # Compiler-generated operations have the caller's location.
        locations = [source for source in locations if source != caller]
    by_line = {(source.code.co_filename, source.line): source for source in locations if source}
    return [by_line[line] for line in sorted(by_line)]


def format_program(program: ir.Program, target: Target, caller: Source | None = None) -> str:
    """Return `program` as text, with the stages numbered as in the report's table."""
    numbers = itertools.count(1)

    def format_block(block: ir.Block) -> Iterator[str]:
        for stage in block:
            schedule_text = describe_schedule(stage, target)
            yield f"# {next(numbers)}: {format_title(stage)}" + (
                f"; {schedule_text}" if schedule_text else ""
            )
            yield from (f"#   {source}" for source in list_sources(stage, caller))
            for line in _format_stage(stage):
                yield from [line] if isinstance(line, str) else _indent_lines(format_block(line))

    head = f"program({', '.join(x.describe() for x in program.arguments)}):"
    body = [*format_block(program.block), f"return {_format_names(program.results)}"]
    return "\n".join([head, *_indent_lines(body)])


def _format_stage(stage: ir.Stage) -> Sequence[str | ir.Block]:
    """Return the lines of `stage`, interleaved with its nested blocks."""
    match stage:
        case ir.Loop(condition, flag, body, carried):
            moves = [f"  {x.base} = {y.base}" for x, y in carried if x.base is not y.base]
            return ["repeat:", condition, f"  stop unless {flag.base}", body, *moves]
        case ir.Branch(index, branches):
            cases = [(f"if {index.base} == {n}:", x) for n, x in enumerate(branches) if x]
            return [line for case in cases for line in case]
        case ir.Tiling(body, count):
            views = [
                f"  {tile.describe()} is {f'a window on axis {spec.axis} of ' if spec else ''}"
                f"{array.base}"
                for tile, array, spec in stage.inputs + stage.outputs
            ]
            return [f"for each of {count} tiles:", *views, body]
        case ir.HostCall(callback, inputs, outputs):
            namespace = "mpi" if callback.message else "python"
            return [
                f"{_format_names(outputs) or '_'} = "
                f"{namespace}.{stage.primitive.name}({_format_names(inputs)})"
            ]
        case ir.LapackCall(op):
            return [
                f"{_format_names(stage.writes)} = lapack.{op.name}({_format_names(stage.reads)})"
            ]
        case TiledContraction(nest=nest):
            factors = " * ".join(
                f"{name}[{_format_names(x.indices)}]" for name, x in zip("LR", stage.factors)
            )
            total = f"total = add({factors} for {_format_iter_vars(nest.reduction_axes)})"
            operands = _ExprFormatter(stage.operands)
            for name, x in zip("LR", stage.operands):
                operands.lines.append(f"{name} = {operands.text[x]}")
            return [
                *operands.lines,
                *_format_loop_nest(nest.spatial_axes, [total, *_format_stores(stage.stores)]),
            ]
        case ir.PrefixScan(stores, iter_vars, op, along):
            return _format_loop_nest(
                iter_vars, _format_stores(stores, f"cumulative {op} along {along} of ")
            )
        case ir.LoopKernel(stores, iter_vars):
            return _format_loop_nest(iter_vars, _format_stores(stores))
    return [repr(stage)]


class _ExprFormatter:
    """Formats expressions. Shared ones get names, or the text could be exponentially long."""

    def __init__(self, roots: Sequence[Expr]) -> None:
        self.lines: list[str] = []
        self.text: dict[Expr, str] = {}
        uses = collections.Counter([*roots, *(x for expr in walk(roots) for x in expr.operands)])
        for expr in walk(roots):
            text = self.format_expr(expr)
            computed = isinstance(expr, (Apply, Reduction)) and expr.operands
            if computed and (
                uses[expr] > 1 or (len(text) > _MAX_EXPR_CHARACTERS and expr not in roots)
            ):
                self.lines.append(f"t{len(self.lines)} = {text}")
                text = f"t{len(self.lines) - 1}"
            self.text[expr] = text

    def format_expr(self, expr: Expr) -> str:
        operands = [self.text[x] for x in expr.operands]
        match expr:
            case Apply(op):
                return f"{op}({', '.join(operands)})" if operands else op
            case Reduction(op, iter_vars):
                return f"{op}({operands[0]} for {_format_iter_vars(iter_vars)})"
            case Load(buffer):
                return f"{buffer.base}[{', '.join(operands)}]"
            case Clamp(_, low, high):
                return f"clamp({operands[0]}, {low}, {high})"
            case FloorDiv(_, divisor) | FloorMod(_, divisor):
                return f"(({operands[0]}) {'//' if type(expr) is FloorDiv else '%'} {divisor})"
            case AffineExpr(terms, offset) if terms:
                parts = [x if k == 1 else f"{k}*{x}" for x, (_, k) in zip(operands, terms)]
                return " + ".join([*parts, str(offset)] if offset else parts)
        return repr(expr)


def _format_stores(stores: Sequence[ir.Store], prefix: str = "") -> list[str]:
    statements = _ExprFormatter(ir.list_store_exprs(stores))
    for store in stores:
        indices = ", ".join(statements.text[index] for index in store.indices)
        is_unconditional = store.condition is scalar_ops.TRUE
        guard = "" if is_unconditional else f" if {statements.text[store.condition]}"
        value = statements.text[store.value]
        statements.lines.append(f"{store.buffer.base}[{indices}] = {prefix}{value}{guard}")
    return statements.lines


def _format_loop_nest(iter_vars: Sequence[IterVar], body: list[str]) -> list[str]:
    return [f"for {_format_iter_vars(iter_vars)}:", *_indent_lines(body)] if iter_vars else body


def _format_iter_vars(iter_vars: Sequence[IterVar]) -> str:
    return ", ".join(f"{iter_var} < {iter_var.extent}" for iter_var in iter_vars)


def _indent_lines(lines: Iterable[str]) -> list[str]:
    return ["  " + line for line in lines]


def _format_names(items: Iterable[object]) -> str:
    return ", ".join(repr(x.base if isinstance(x, ir.Buffer) else x) for x in items)


def _format_sizes(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes)) or "1"


def _format_types(buffers: Sequence[ir.Buffer]) -> str:
    names = [f"{dtypes.get_short_name(x.dtype)}{format_shape(x.shape)}" for x in buffers[:3]]
    return ", ".join(names) + (f" and {len(buffers) - 3} more" if len(buffers) > 3 else "")
