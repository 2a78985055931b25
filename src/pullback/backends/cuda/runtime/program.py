"""A compiled program as a Python function from GPU arrays to a tuple of GPU arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pullback.backends.cuda.runtime.driver import Driver
from pullback.backends.cuda.runtime.thunks import ExecutionContext, Thunk, execute_thunks
from pullback.compiler.stages.ir import HostCall
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.devices import CommittedArray, Device
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.types import ArrayType
from pullback.loops.ir import Module

STATUS_BYTES = 64
"""The size of the failed-check record at the start of the arena."""


@frozen
class ExecutionPlan:
    """A compiled program. A call's allocations are the arena, the arguments, then the new
    results.
    """

    module: Module
    thunks: Sequence[Thunk]
    arguments: list[ArrayType]
    results: Sequence[ArrayType]
    forwarded: Sequence[int]
    """For each result, the index of the argument that it forwards, or -1."""
    arena_bytes: int
    checks: Sequence[HostCall]
    largest_type: ArrayType | None


def allocate_or_raise(driver: Driver, size: int, *details: tuple[str, Any]) -> Any:
    try:
        return driver.allocate(size)
    except MemoryError:
        used, limit = (driver.get_memory_stats()[f"bytes_{x}"] / 2**30 for x in ("in_use", "limit"))
        message = f"Cannot allocate {size / 2**30:.1f} GiB on the GPU."
        fix = f"This process has {used:.1f} GiB of its {limit:.1f} in use. Try a smaller batch."
        raise make_error(MemoryError, message, *details, fix=fix) from None


class Program:
    """A loaded program. Calls are asynchronous, unless the program has checks."""

    def __init__(self, plan: ExecutionPlan, device: Device, driver: Driver) -> None:
        self.device, self.driver, self.kernels = device, driver, driver.load_module(plan.module)
        self.plan = replace(plan, module=Module())  # Free the loop IR.

    def __call__(self, *args: Any) -> Any:
        plan, device, driver = self.plan, self.device, self.driver
        for x in args:
            if type(x) is not CommittedArray or x.device is not device:
                return NotImplemented
        if [x.aval for x in args] != plan.arguments:
            return NotImplemented
        driver.make_current()
        arena = allocate_or_raise(
            driver, plan.arena_bytes, ("the largest array", plan.largest_type)
        )
        results: list[Array] = []
        bases = [arena.ptr, *[x.memory.ptr for x in args]]
        for aval, argument in zip(plan.results, plan.forwarded):
            if argument < 0:
                memory = allocate_or_raise(driver, aval.nbytes, ("a result", aval))
                bases.append(memory.ptr)
            results.append(CommittedArray(aval, device, memory) if argument < 0 else args[argument])
        context = ExecutionContext(driver, self.kernels, tuple(bases), self.raise_failed_check)
        if plan.checks:
            driver.fill_zeros(arena.ptr, STATUS_BYTES)
        execute_thunks(plan.thunks, context)
        self.raise_failed_check(context)
        return tuple(results)

    def raise_failed_check(self, context: ExecutionContext) -> None:
        if self.plan.checks:
            status = self.driver.read(context.base_addresses[0], (3,), dtypes.int64)
            if status[0]:
                callback = self.plan.checks[status[1]].callback
                callback.function(np.ndarray((), callback.inputs[0].dtype, status, 16))
