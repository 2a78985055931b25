"""An event listener that splits each function's time into tracing, compiling and running."""

import collections
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from pullback.control.call import Call
from pullback.core import monitoring
from pullback.core.graph import Graph
from pullback.core.monitoring import Code
from pullback.core.primitive import Primitive
from pullback.core.source_info import BackwardSource, get_current_source
from pullback.core.staging import ANONYMOUS
from pullback.core.types import ArrayType
from pullback.reports import cache_misses
from pullback.reports.cache_misses import Signature
from pullback.transforms.arguments import Function, get_function_name
from pullback.transforms.specialization import Arguments

TRACING, COMPILING, RUNNING = PHASES = "tracing", "compiling", "running"
_MAX_SIGNATURES = 64
_TRANSFORM_MODULES = "pullback.transforms.", "pullback.distributed."


@dataclass
class PhaseStats:
    """The statistics of one phase of one function. `seconds` excludes nested phases."""

    count: int = 0
    seconds: float = 0.0
    spans: list[list[float]] = field(default_factory=list)

    def add_span(self, start: float, end: float, nested_seconds: float) -> None:
        self.count += 1
        self.seconds += end - start - nested_seconds
        # Merge spans across gaps too small to draw, which bounds the timeline of a long script.
        if self.spans and start - self.spans[-1][1] < end / 500:
            self.spans[-1][1] = end
        else:
            self.spans.append([start, end])


@dataclass
class ProfileEntry:
    """A function, or a primitive that was applied outside `jit`."""

    name: str
    phase_stats: dict[str, PhaseStats] = field(
        default_factory=lambda: {p: PhaseStats() for p in PHASES}
    )
    signatures: collections.deque[Signature] = field(
        default_factory=lambda: collections.deque(maxlen=_MAX_SIGNATURES)
    )
    graph: Graph | None = None
    """The function's graph, or None if it has had several."""

    @property
    def seconds(self) -> float:
        return sum(stats.seconds for stats in self.phase_stats.values())


class _ThreadState(threading.local):
    phase: str | None = None
    nested_seconds = 0.0
    """The time spent so far in phases nested in the current one."""
    last_miss: tuple[str, str] = ("", "")
    """The description and the entry name of the `jit` function that last missed its cache."""


class Profile(monitoring.EventListener):
    """A `ProfileEntry` for each function, updated while the program runs."""

    def __init__(self) -> None:
        self.entries: dict[str, ProfileEntry] = {}
        self.retraces = collections.Counter[tuple[str, str, str]]()
        """How often each (function, calling line, reason) was traced or compiled again."""
        self.thread, self.start_time, self.seconds = _ThreadState(), time.perf_counter(), 0.0
        self.compiled: set[int] = set()

    def get_entry(self, description: str) -> ProfileEntry:
        name = self.thread.last_miss[1] if description == self.thread.last_miss[0] else description
        return self.entries.setdefault(name, ProfileEntry(name))

    def enter_phase(self, phase: str) -> tuple[str | None, float, float]:
        thread = self.thread
        outer = thread.phase, thread.nested_seconds, time.perf_counter() - self.start_time
        thread.phase, thread.nested_seconds = phase, 0.0
        return outer

    def exit_phase(
        self, stats: PhaseStats, phase: str | None, nested_seconds: float, start: float
    ) -> None:
        thread, end = self.thread, time.perf_counter() - self.start_time
        stats.add_span(start, end, thread.nested_seconds)
        thread.phase, thread.nested_seconds = phase, nested_seconds + end - start

    @contextmanager
    def measure_phase(self, entry: ProfileEntry, phase: str) -> Iterator[None]:
        outer = self.enter_phase(phase)
        try:
            yield
        finally:
            self.exit_phase(entry.phase_stats[phase], *outer)

    def wrap_with_timer(self, entry: ProfileEntry, code: Code) -> Code:
        """Return `code` with timing. This inlines `measure_phase`, because it runs on every
        call.
        """
        stats = entry.phase_stats[RUNNING]

        def run_timed(*args: Any) -> Any:
            outer, outs = self.enter_phase(RUNNING), None
            try:
                return (outs := code(*args))
            finally:
                if outs is NotImplemented:  # The arguments were for another specialization.
                    self.thread.phase, self.thread.nested_seconds, _ = outer
                else:
                    self.exit_phase(stats, *outer)

        return run_timed

    def measure_compilation(
        self, entry: ProfileEntry, key: int, compile: Callable[[], Code]
    ) -> Code:
        with self.measure_phase(entry, COMPILING):
            code = compile()
        # Equal programs share their code.
        entry.phase_stats[COMPILING].count -= key in self.compiled
        self.compiled.add(key)
        return self.wrap_with_timer(entry, code)

    def record_signature(self, entry: ProfileEntry, signature: Signature) -> None:
        # A backward pass does not count as a retrace of its forward pass.
        if earlier := [
            call for call in entry.signatures if call.is_backward == signature.is_backward
        ]:
            reason = cache_misses.explain_cache_miss(signature, earlier)
            self.retraces[entry.name, str(get_current_source() or ""), reason] += 1
        entry.signatures.append(signature)

    def trace_scope(self, description: str) -> AbstractContextManager[None]:
        if self.thread.phase in (TRACING, COMPILING):  # The time belongs to the enclosing phase.
            return nullcontext()
        name = "transforms of traces" if description == ANONYMOUS else description
        return self.measure_phase(self.get_entry(name), TRACING)

    def on_cache_miss(self, arguments: Arguments, types: Sequence[ArrayType]) -> None:
        if self.thread.phase not in (TRACING, COMPILING):
            description = arguments.function.description
            self.thread.last_miss = description, _format_full_name(arguments.function.fun)
            self.record_signature(
                self.get_entry(description), Signature.from_call(arguments, types)
            )

    def compile_function(
        self, description: str, graph: Graph, compile: Callable[[Graph], Code]
    ) -> Code:
        entry = self.get_entry(description)
        entry.graph = (
            graph if not entry.phase_stats[COMPILING].spans or graph == entry.graph else None
        )
        return self.measure_compilation(entry, hash(graph), lambda: compile(graph))

    def compile_primitive(
        self, primitive: Primitive, types: Sequence[ArrayType], compile: Callable[..., Code]
    ) -> Code:
        source = get_current_source()
        location = (
            f" at {os.path.basename(source.code.co_filename)}:{source.line}" if source else ""
        )
        is_call = type(primitive) is Call
        name = "a transformed jit function" if is_call else f"{primitive.name} outside jit"
        entry = self.get_entry(name + location)
        self.record_signature(
            entry, Signature.from_primitive(primitive, types, type(source) is BackwardSource)
        )
        return self.measure_compilation(
            entry, hash((primitive, *types)), lambda: compile(primitive, types)
        )

    def wrap_numpy_function(self, run: Code) -> Code:
        return self.wrap_with_timer(
            self.get_entry("operations outside jit, on NumPy and SciPy"), run
        )

    def list_slowest_entries(self) -> list[ProfileEntry]:
        return sorted(self.entries.values(), key=lambda entry: -entry.seconds)


def _format_full_name(fun: Function) -> str:
    """Return a name such as "jit(grad(loss)) at train.py:12", to distinguish lambdas and
    derivatives.
    """
    transforms = ["jit"]
    while inner := getattr(fun, "func" if type(fun) is functools.partial else "__wrapped__", None):
        if getattr(fun, "__globals__", {}).get("__name__", "").startswith(_TRANSFORM_MODULES):
            transforms.append(fun.__code__.co_qualname.split(".")[0].lstrip("_"))
        fun = inner
    code = getattr(fun, "__code__", None)
    location = f" at {os.path.basename(code.co_filename)}:{code.co_firstlineno}" if code else ""
    return "(".join([*transforms, get_function_name(fun)]) + ")" * len(transforms) + location
