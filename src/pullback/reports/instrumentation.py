"""The instrumentation that `explain` adds to generated code to count and time its stages."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from pullback.backends.cpu.kernel_emitter import Launch, Probe
from pullback.compiler.stages import ir
from pullback.loops.builder import Builder
from pullback.loops.ir import I32, I64, POINTER, Value
from pullback.runtime.structs import WORD_BYTES

_MIN_TIMED_CYCLES = 1500
"""A shorter kernel in a loop is not timed individually: two clock reads take about 150 cycles."""


class LaunchRecorder(Probe):
    """Records each stage's launch, keyed by its `id`. A stage inlined in a loop has no entry."""

    def __init__(self) -> None:
        self.launches: dict[int, Launch] = {}
        self.stage_stack: list[ir.Stage] = []

    @contextmanager
    def instrument_stage(self, b: Builder, stage: ir.Stage) -> Iterator[None]:
        self.stage_stack.append(stage)
        yield
        self.stage_stack.pop()

    def record_launch(self, launch: Launch) -> None:
        # A loop's own launches are copies of its carries.
        if not isinstance(self.stage_stack[-1], ir.Loop):
            self.launches[id(self.stage_stack[-1])] = launch

    def select_timed_stages(self, block: ir.Block, in_loop: bool = False) -> set[int]:
        """Return the `id`s of the stages for which the timing overhead is negligible."""
        stage_ids = set[int]()
        for stage in block:
            inner = [
                self.select_timed_stages(body, in_loop or isinstance(stage, ir.Loop))
                for body in stage.get_blocks()
            ]
            launch = self.launches.get(id(stage))
            is_long = isinstance(stage, ir.HostCall) or (
                launch and launch.cycles >= _MIN_TIMED_CYCLES
            )
            if is_long or any(inner) or not in_loop:
                stage_ids.update([id(stage)], *inner)
        return stage_ids


class StageTimers(Probe):
    """Emits code that counts each block's executions and each `timed` stage's nanoseconds."""

    def __init__(self, block: ir.Block, timed: Collection[int]) -> None:
        stages = list(ir.walk_stages(block))
        self.timed, self.rows = timed, {id(stage): row for row, stage in enumerate(stages)}
        blocks = [block, *(inner for stage in stages for inner in stage.get_blocks())]
        self.first_stage_ids = {id(inner[0]) for inner in blocks if inner}
        tilings = [stage for stage in stages if isinstance(stage, ir.Tiling) and stage.parallel]
        self.parallel_stage_ids = {id(x) for tiling in tilings for x in ir.walk_stages(tiling.body)}
        self.totals = np.zeros((len(stages), 8), np.int64)
        """One cache line per stage, which starts with its execution count and its nanoseconds."""

    @contextmanager
    def instrument_stage(self, b: Builder, stage: ir.Stage) -> Iterator[None]:
        def emit_increment(column: int, amount: Value | int) -> None:
            address = self.totals[self.rows[id(stage)], column:].ctypes.data
            total = b.cast(b.constant(address), POINTER)
            if id(stage) in self.parallel_stage_ids:
                b.atomic("add", total, amount)
            else:
                b.store(total, b.load(total, I64) + amount)

        if id(stage) in self.first_stage_ids:
            emit_increment(0, 1)
        start = _emit_clock_read(b) if id(stage) in self.timed else None
        yield
        if start is not None:
            emit_increment(1, _emit_clock_read(b) - start)


def _emit_clock_read(b: Builder) -> Value:
    timespec = b.alloca(2 * WORD_BYTES)
    b.call("clock_gettime", I32, b.constant(time.CLOCK_MONOTONIC, I32), timespec)
    return b.op("add", b.load(timespec, I64) * 1_000_000_000, b.load(timespec, I64, WORD_BYTES))
