"""Divide a loop nest into tasks for the thread pool."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

from pullback.backends.cpu import tuning
from pullback.core.frozen import frozen
from pullback.loops.ir import Value


def choose_task_count(cycles: float) -> int:
    """Return the task count for `cycles` of work: a power of two, to divide evenly among
    threads.
    """
    return min(
        tuning.MAX_TASKS,
        1 << int(min(cycles / tuning.MIN_TASK_CYCLES / 3, tuning.MAX_TASKS)).bit_length(),
    )


def delinearize_index(linear_index: Value, sizes: Sequence[int]) -> list[Value]:
    """Return the indices of `linear_index` in a row-major grid of shape `sizes`."""
    indices = []
    for size in sizes[:0:-1]:
        indices.append(linear_index % size if size > 1 else linear_index.builder.constant(0))
        linear_index = linear_index / size
    return (
        [linear_index if sizes[0] > 1 else linear_index.builder.constant(0), *reversed(indices)]
        if sizes
        else []
    )


@frozen
class TaskGrid:
    """A task runs one iteration of each outer loop, and one of `chunk_count` chunks of the next."""

    outer_trip_counts: tuple[int, ...]
    trip_count: int
    chunk_count: int

    @staticmethod
    def from_trip_counts(trip_counts: Sequence[int], task_count: int) -> "TaskGrid":
        for depth, trip_count in enumerate(trip_counts):
            outer_count = math.prod(trip_counts[:depth])
            if 2 * outer_count * trip_count >= task_count or depth == len(trip_counts) - 1:
                return TaskGrid(
                    tuple(trip_counts[:depth]),
                    trip_count,
                    min(trip_count, -(-task_count // outer_count)),
                )
        return TaskGrid((), 1, 1)

    @property
    def task_count(self) -> int:
        return math.prod(self.outer_trip_counts) * self.chunk_count

    def emit_task_ranges(self, task: Value) -> list[Value | tuple[Value, Value]]:
        """Return the iteration, or the (start, stop) range, of `task` in each parallel loop."""
        if self.task_count == 1:
            return []
        *outer, chunk = delinearize_index(task, [*self.outer_trip_counts, self.chunk_count])
        return [
            *outer,
            (
                chunk * self.trip_count / self.chunk_count,
                (chunk + 1) * self.trip_count / self.chunk_count,
            ),
        ]

    def enter_loops(self, stack: ExitStack, task: Value, trip_counts: Sequence[int]) -> list[Value]:
        """Open the loops of `trip_counts`, restricted to `task`, and return their induction
        variables.
        """
        task_ranges = self.emit_task_ranges(task)
        loop_ranges = [
            *task_ranges,
            *[(0, trip_count) for trip_count in trip_counts[len(task_ranges) :]],
        ]
        loop = task.builder.loop
        return [
            x if isinstance(x, Value) else stack.enter_context(loop(x[1], x[0]))
            for x in loop_ranges
        ]
