"""A kernel that calls LAPACK on each matrix of a batch, in parallel over the batch."""

from contextlib import ExitStack

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen.parallel_tasks import TaskGrid, choose_task_count
from pullback.compiler.stages.memory_planning import round_up
from pullback.loops.builder import Builder
from pullback.loops.ir import POINTER, U8, Value
from pullback.primitives.linalg.lapack import Lapack, Slot
from pullback.runtime.structs import StructView


def estimate_cycles(op: Lapack) -> float:
    """Return an approximate lower bound: a fixed call overhead plus work cubic in the dimension."""
    cycles: float = (
        tuning.LAPACK_CALL_CYCLES
        + tuning.LAPACK_ELEMENT_CYCLES * op.size
        + tuning.LAPACK_MAC_CYCLES * op.size**1.5
    )
    return op.count * cycles


def emit_task(b: Builder, op: Lapack, table: Value, scratch: Value, task: Value) -> tuple[int, int]:
    """Emit the body of one task. Return the task count and the scratch bytes per task."""
    grid = TaskGrid.from_trip_counts(
        [op.count], 1 if op.is_threaded else choose_task_count(estimate_cycles(op))
    )
    pointers, scratch_bytes = [], 0
    with ExitStack() as stack:
        (batch_index,) = grid.enter_loops(stack, task, [op.count])
        for argument in op.arguments:
            match argument:
                case Slot(slot_index, stride):
                    pointers.append(
                        b.offset(StructView(table).read(slot_index, POINTER), batch_index * stride)
                    )
                case bytes():
                    pointers.append(b.alloca(len(argument)))
                    bits = tuple(argument) if len(argument) > 1 else argument[0]
                    b.store(pointers[-1], b.constant(bits, U8.with_lanes(len(argument))))
                case int():
                    pointers.append(b.offset(scratch, scratch_bytes))
                    scratch_bytes += round_up(argument)
        b.call(op.routine, None, *pointers)
    return grid.task_count, scratch_bytes
