"""An estimate of a program's speed-up on many threads, from its stages' times and task counts.

It accounts for serial stages, idle threads, dispatch, and the extra packing of smaller blocks. It
assumes that memory bandwidth grows with the thread count, so it is an upper bound.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pullback.backends.cpu.codegen import loop_scheduler
from pullback.backends.cpu.contraction.lowering import TiledContraction
from pullback.backends.cpu.kernel_emitter import Launch
from pullback.compiler.stages import ir
from pullback.loops.target import Target

ESTIMATED_THREAD_COUNT = 32
_FORK_JOIN_SECONDS = 2e-6


class Scaling(NamedTuple):
    """The estimated time on one thread, and on `ESTIMATED_THREAD_COUNT` threads."""

    serial_seconds: float
    parallel_seconds: float

    @property
    def speedup(self) -> float:
        return self.serial_seconds / self.parallel_seconds if self.parallel_seconds else 1.0


def sum_scalings(scalings: Sequence[Scaling]) -> Scaling:
    return Scaling(
        sum(x.serial_seconds for x in scalings), sum(x.parallel_seconds for x in scalings)
    )


class ScalingModel:
    """Compares `block`, which ran on `thread_count` threads, with its many-thread compilation."""

    def __init__(
        self,
        block: ir.Block,
        many_thread_block: ir.Block,
        launches: Mapping[int, Launch],
        thread_count: int,
        target: Target,
    ) -> None:
        self.launches, self.thread_count, self.target = launches, thread_count, target
        # The thread count changes how kernels are divided, but not which ones there are.
        pairs = zip(ir.walk_stages(block), ir.walk_stages(many_thread_block))
        self.counterparts = {id(x): y for x, y in pairs if type(x) is type(y)}

    def estimate_region(self, seconds: float, children: Sequence[tuple[float, Scaling]]) -> Scaling:
        """Return the scaling of a serial region, given its timed children's seconds and scaling."""
        rest = max(seconds - sum(child_seconds for child_seconds, _ in children), 0)
        return sum_scalings([Scaling(rest, rest), *(scaling for _, scaling in children)])

    def estimate_launch(self, stage: ir.Stage, seconds: float, run_count: float) -> Scaling:
        """Return the scaling of a kernel or a parallel tiling, which ran `run_count` times."""
        task_count = self.launches[id(stage)].task_count
        serial_seconds = seconds * _compute_parallelism(task_count, self.thread_count)
        work_ratio = 1.0
        match stage, self.counterparts.get(id(stage)):
            case TiledContraction(schedule=current), TiledContraction(schedule=schedule):
                task_count, work_ratio = schedule.task_count, schedule.cycles / current.cycles
            case _, ir.LoopKernel() as kernel if kernel.serial_axes:
                nests = loop_scheduler.schedule_kernel(kernel, self.target)
                task_count = loop_scheduler.count_tasks(nests)
        parallelism = _compute_parallelism(task_count, ESTIMATED_THREAD_COUNT)
        dispatch_seconds = run_count * _FORK_JOIN_SECONDS * (task_count > 1)
        return Scaling(serial_seconds, serial_seconds * work_ratio / parallelism + dispatch_seconds)


def _compute_parallelism(task_count: int, thread_count: int) -> float:
    """Return the mean number of busy threads, for tasks of equal length."""
    return task_count / -(-task_count // thread_count) if task_count else 1.0
