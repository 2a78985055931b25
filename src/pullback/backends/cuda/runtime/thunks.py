"""Thunks, the host's commands: kernel launches, library calls and control flow."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pullback.backends.cuda import tuning
from pullback.backends.cuda.runtime import library_calls
from pullback.backends.cuda.runtime.driver import Driver, KernelLauncher
from pullback.backends.cuda.schedule.ir import Gemm
from pullback.compiler.stages.ir import HostCall
from pullback.core import dtypes
from pullback.core.admission_cache import AdmissionCache
from pullback.core.array import Values
from pullback.core.dtypes import DType


class BufferSlice(NamedTuple):
    """A byte `offset` into the allocation with index `allocation`."""

    allocation: int
    offset: int


class ExecutionContext(NamedTuple):
    """The state of one call of a program."""

    driver: Driver
    kernels: dict[str, KernelLauncher]
    base_addresses: tuple[int, ...]
    raise_failed_check: Callable[["ExecutionContext"], None]
    """Synchronizes, and raises if a check has failed."""
    stream: int = 0

    def get_addresses(self, slices: Sequence[BufferSlice]) -> list[int]:
        return [self.base_addresses[allocation] + offset for allocation, offset in slices]

    def read_scalar(self, buffer_slice: BufferSlice, dtype: DType) -> int:
        self.raise_failed_check(self)
        return int(
            self.driver.read(
                self.base_addresses[buffer_slice.allocation] + buffer_slice.offset, (), dtype
            )
        )


class Thunk:
    launch_count: float = 1
    """The number of operations enqueued. Infinite if the thunk synchronizes with the GPU."""

    def __call__(self, context: ExecutionContext) -> None:
        raise NotImplementedError

    def group_nested_thunks(self) -> "Thunk":
        """Return this thunk with `group_into_graphs` applied to its nested sequences."""
        return self


def execute_thunks(thunks: Sequence[Thunk], context: ExecutionContext) -> None:
    for thunk in thunks:
        thunk(context)


@dataclass
class KernelThunk(Thunk):
    function: str
    blocks: int
    threads: int
    slices: Sequence[BufferSlice]

    def __call__(self, context: ExecutionContext) -> None:
        context.kernels[self.function](
            self.blocks, self.threads, context.get_addresses(self.slices), context.stream
        )


@dataclass
class GemmThunk(Thunk):
    gemm: Gemm
    slices: Sequence[BufferSlice]

    def __call__(self, context: ExecutionContext) -> None:
        context.driver.run_gemm(self.gemm, context.get_addresses(self.slices), context.stream)


@dataclass
class CopyThunk(Thunk):
    destination: BufferSlice
    source: BufferSlice
    size: int

    def __call__(self, context: ExecutionContext) -> None:
        destination, source = context.get_addresses([self.destination, self.source])
        context.driver.copy(destination, source, self.size, context.stream)


@dataclass
class CustomCallThunk(Thunk):
    """A call to an NVIDIA library, or to a user's callback on the host."""

    call: HostCall
    slices: Sequence[BufferSlice]
    launch_count = math.inf

    def __call__(self, context: ExecutionContext) -> None:
        driver, callback, input_count = context.driver, self.call.callback, len(self.call.inputs)
        types = [*callback.inputs, *callback.outputs]
        arrays = [
            (address, aval.shape, dtypes.get_storage_dtype(aval.dtype))
            for address, aval in zip(context.get_addresses(self.slices), types)
        ]
        if library_calls.has_routine(self.call.primitive) and all(x.size for x in callback.inputs):
            with driver.use_default_stream():
                views = [driver.make_view(*array) for array in arrays]
                outputs = library_calls.run_routine(
                    driver, self.call.primitive, views[:input_count]
                )
                for view, values in zip(views[input_count:], outputs):
                    view[...] = values.reshape(view.shape)
            return
        context.raise_failed_check(context)
        with np.errstate(all="ignore"):
            results = callback.function(*itertools.starmap(driver.read, arrays[:input_count]))
        for (address, shape, dtype), values in zip(arrays[input_count:], results, strict=True):
            contiguous: Values = np.broadcast_to(values, shape).astype(dtype, order="C")
            driver.write(address, contiguous)


class LoopPhase(NamedTuple):
    condition: Sequence[Thunk]
    flag: BufferSlice
    body: Sequence[Thunk]
    on_exit: Sequence[Thunk]
    """The thunks to run instead of `body` when the loop exits."""


@dataclass
class WhileThunk(Thunk):
    """A host loop. With double-buffered carries, even and odd iterations have different
    `phases`.
    """

    phases: Sequence[LoopPhase]
    trip_count: int | None

    def __post_init__(self) -> None:
        body_launches = sum(thunk.launch_count for thunk in self.phases[0].body)
        self.launch_count = math.inf if self.trip_count is None else self.trip_count * body_launches

    def __call__(self, context: ExecutionContext) -> None:
        for iteration, phase in enumerate(itertools.cycle(self.phases)):
            if self.trip_count is None:
                execute_thunks(phase.condition, context)
            if not (
                context.read_scalar(phase.flag, dtypes.bool_)
                if self.trip_count is None
                else iteration < self.trip_count
            ):
                execute_thunks(phase.on_exit, context)
                return
            execute_thunks(phase.body, context)

    def group_nested_thunks(self) -> Thunk:
        phases = [
            LoopPhase(group_into_graphs(c), flag, group_into_graphs(b), on_exit)
            for c, flag, b, on_exit in self.phases
        ]
        return replace(self, phases=phases)


@dataclass
class ConditionalThunk(Thunk):
    index: BufferSlice
    dtype: DType
    branches: Sequence[Sequence[Thunk]]
    launch_count = math.inf

    def __call__(self, context: ExecutionContext) -> None:
        branch_index = min(
            max(context.read_scalar(self.index, self.dtype), 0), len(self.branches) - 1
        )
        execute_thunks(self.branches[branch_index], context)

    def group_nested_thunks(self) -> Thunk:
        return replace(self, branches=list(map(group_into_graphs, self.branches)))


class _GraphCache(AdmissionCache[Callable[[], None]]):
    admission_threshold = 1


@dataclass
class CudaGraphThunk(Thunk):
    """Thunks that are launched as one CUDA graph, from the second call with the same addresses.

    Addresses usually repeat, since each call reuses the memory freed by the call before the last.
    """

    thunks: Sequence[Thunk]
    graphs: _GraphCache = field(
        default_factory=lambda: _GraphCache(capacity=tuning.MAX_CACHED_GRAPHS), repr=False
    )

    def __call__(self, context: ExecutionContext) -> None:
        def enqueue(stream: int) -> None:
            execute_thunks(self.thunks, context._replace(stream=stream))

        if graph := self.graphs.get_or_build(
            context.base_addresses, context.driver.capture_graph, enqueue
        ):
            graph()
        else:
            execute_thunks(self.thunks, context)


def group_into_graphs(thunks: Sequence[Thunk]) -> list[Thunk]:
    """Return `thunks`, with each sequence that needs no synchronization as one `CudaGraphThunk`."""
    grouped: list[Thunk] = []
    for is_capturable, group in itertools.groupby(
        thunks, lambda thunk: thunk.launch_count <= tuning.MAX_GRAPH_LAUNCHES
    ):
        sequence = list(group)
        if not is_capturable:
            grouped += [thunk.group_nested_thunks() for thunk in sequence]
        else:
            grouped += (
                [CudaGraphThunk(sequence)]
                if sum(x.launch_count for x in sequence) >= tuning.MIN_GRAPH_LAUNCHES
                else sequence
            )
    return grouped
