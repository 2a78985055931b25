"""`explain`: report the stages that a function compiles to, and the time of each."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pullback.backends.cpu import pipeline
from pullback.backends.cpu.backend import BACKEND
from pullback.backends.cpu.program_emitter import lower_program
from pullback.compiler.spmd.executable import build_local_graph
from pullback.compiler.spmd.sharded_array import get_local_shards, wrap_local_shards
from pullback.compiler.stages import ir
from pullback.core import allocator
from pullback.core.array import Concrete
from pullback.core.devices import select_device, to_host
from pullback.core.errors import make_error
from pullback.core.source_info import Source, get_current_source
from pullback.core.tracing import EAGER, tracing
from pullback.loops import llvm_compile, llvm_emitter
from pullback.reports import cost_analysis, html, listing, tables
from pullback.reports.cost_analysis import Work
from pullback.reports.instrumentation import LaunchRecorder, StageTimers
from pullback.reports.roofline import Limits, measured_limits
from pullback.reports.scaling import ESTIMATED_THREAD_COUNT, Scaling, ScalingModel, sum_scalings
from pullback.reports.tables import Table, format_bytes, format_count, format_duration, format_rate
from pullback.runtime.mpi import launcher
from pullback.transforms.arguments import Function, describe_transform
from pullback.transforms.jit import Jitted
from pullback.transforms.specialization import Arguments, Traceable

FORMS = "graph", "rewritten", "stages", "loops", "llvm", "assembly"
_MAX_CALLS = 1000
_MAX_ROWS = 30
"""Applies to the terminal and the timeline. The HTML table has every stage."""
_MAX_SOURCE_LINES = 6
_MAX_BOTTLENECKS = 3


@dataclass
class StageReport:
    """One stage of the program. Its `runs`, `seconds` and `work` are per call of the function."""

    number: int
    depth: int
    """The number of enclosing loops, branches and tilings."""
    title: str
    schedule: str
    sources: list[Source]
    runs: float
    seconds: float | None
    """None if the stage is in a loop and too short to time individually."""
    memory: int
    """The bytes that one execution accesses."""
    work: Work
    children: list["StageReport"] = field(default_factory=list)
    scaling: Scaling | None = None
    """An estimate for many threads. None if `seconds` is, and inside a parallel tiling."""

    def compute_utilization(self, limits: Limits) -> tuple[str, float] | None:
        """Return the binding limit, "peak" or "bandwidth", and the fraction of it that is
        reached.
        """
        lower_bounds = self.work.compute_min_seconds(limits, self.memory)
        bound = max(lower_bounds, key=lower_bounds.__getitem__)
        return (
            (bound, lower_bounds[bound] / self.seconds)
            if self.seconds and lower_bounds[bound]
            else None
        )


class Explanation:
    """A function, compiled and measured for some arguments. `print` it for the table."""

    def __init__(self, call: Arguments, seconds: float) -> None:
        self.description, self._options, arrays = (
            call.function.description,
            BACKEND.get_options(),
            call.to_arrays(),
        )
        self._target = self._options.target
        self._caller, started = get_current_source(), time.perf_counter()
        traced = call.trace([x.aval for x in arrays])
        self.tracing_seconds = time.perf_counter() - started
        inputs = [*traced.captured, *arrays, *traced.state.load()]
        if (device := select_device(inputs)).platform != "cpu":
            message = (
                f"{self.description} measures code for the CPU, but this call would run on "
                f"{device}."
            )
            raise make_error(
                NotImplementedError, message, fix="Profile it with NVIDIA's Nsight tools."
            )
        self._graph, layouts = (
            build_local_graph(traced.graph, inputs) if launcher.world else (traced.graph, ())
        )
        donated = () if launcher.world else traced.donated_inputs
        self._options = replace(self._options, donated_inputs=donated)
        self._launches = LaunchRecorder()
        self._program = pipeline.build_stages(self._graph, self._options)
        self._lowered = lower_program(self._program, self._target, self._launches)
        executable, _ = pipeline.compile_and_load(self._graph, self._lowered, self._target)
        self.compiling_seconds = time.perf_counter() - started - self.tracing_seconds

        block = self._program.block
        self._timers = StageTimers(block, self._launches.select_timed_stages(block))
        instrumented_module = lower_program(self._program, self._target, self._timers)
        instrumented, _ = pipeline.compile_and_load(self._graph, instrumented_module, self._target)
        operands = [to_host(x) if isinstance(x, Concrete) else x for x in get_local_shards(inputs)]
        outs, first_call_seconds = _time_call(instrumented, operands, donated)
        outs = wrap_local_shards(outs, layouts) if layouts else outs
        self.result = traced.out_tree.unflatten(traced.state.store(outs, call.dynamic))
        times, readings = list[float](), []
        # A function that prints, or has some other effect, must run only once.
        if not self._graph.effectful:
            _warm_up_allocator(executable, operands, donated)
        deadline = time.perf_counter() + seconds
        while not self._graph.effectful and len(times) < _MAX_CALLS:
            self._timers.totals[:] = 0
            _time_call(instrumented, operands, donated)
            readings.append(self._timers.totals.copy())
            times.append(_time_call(executable, operands, donated)[1])
            if time.perf_counter() > deadline:
                break
        self.seconds: float = statistics.median(times or [first_call_seconds])
        """The median time of one call, without instrumentation."""
        self._totals = np.median(readings or [self._timers.totals], axis=0)
        self._outermost = self._build_stage_reports(block, depth=0, seconds_per_tick=1e-9)
        self.stages = list(_flatten_stages(self._outermost))
        """Each `StageReport`, in program order."""
        self.limits = measured_limits()
        self.scaling = self._estimate_scaling()
        """The estimated speed-up on many threads. No such run is measured."""

    def _estimate_scaling(self) -> Scaling:
        options = replace(self._options, thread_count=ESTIMATED_THREAD_COUNT)
        block, launches = self._program.block, self._launches.launches
        model = ScalingModel(
            block,
            pipeline.build_stages(self._graph, options).block,
            launches,
            self._options.thread_count,
            self._target,
        )
        stages = list(ir.walk_stages(block))

        def estimate_stages(reports: Sequence[StageReport]) -> list[tuple[float, Scaling]]:
            for x in reports:
                if x.seconds is None:
                    continue
                if id(stage := stages[x.number - 1]) in launches:
                    x.scaling = model.estimate_launch(stage, x.seconds, x.runs)
                else:
                    x.scaling = model.estimate_region(x.seconds, estimate_stages(x.children))
            return [(x.seconds or 0, x.scaling) for x in reports if x.scaling]

        return sum_scalings([scaling for _, scaling in estimate_stages(self._outermost)])

    def _describe_scaling(self) -> str:
        def get_idle_seconds(stage: StageReport) -> float:
            serial_seconds, parallel_seconds = stage.scaling or (0, 0)
            return parallel_seconds - serial_seconds / ESTIMATED_THREAD_COUNT

        leaves = [x for x in self.stages if not any(inner.scaling for inner in x.children)]
        bottlenecks = sorted(leaves, key=get_idle_seconds, reverse=True)[:_MAX_BOTTLENECKS]
        numbers = ", ".join(str(x.number) for x in bottlenecks if x.scaling)
        return (
            f"Estimate, not measured: {self.scaling.speedup:.1f}x as fast on "
            f"{ESTIMATED_THREAD_COUNT} threads as on one, if memory bandwidth suffices."
        ) + (f" The stages that limit it most: {numbers}." if numbers else "")

    def _build_stage_reports(
        self, block: ir.Block, depth: int, seconds_per_tick: float
    ) -> list[StageReport]:
        timers, reports = self._timers, []

        def get_nanoseconds(stage: ir.Stage) -> float:
            return float(self._totals[timers.rows[id(stage)], 1])

        for stage in block:
            runs, scale = float(self._totals[timers.rows[id(block[0])], 0]), seconds_per_tick
            if isinstance(stage, ir.Tiling) and stage.parallel:  # Its threads' times overlap.
                scale *= min(
                    1, get_nanoseconds(stage) / max(1, sum(map(get_nanoseconds, stage.body)))
                )
            inner = [
                x
                for body in stage.get_blocks()
                for x in self._build_stage_reports(body, depth + 1, scale)
            ]
            measured = StageReport(
                number=timers.rows[id(stage)] + 1,
                depth=depth,
                title=listing.format_title(stage),
                schedule=self._describe_schedule(stage),
                sources=listing.list_sources(stage, self._caller),
                runs=runs,
                seconds=get_nanoseconds(stage) * seconds_per_tick
                if id(stage) in timers.timed
                else None,
                memory=cost_analysis.compute_stage_footprint(stage),
                work=sum((x.work for x in inner), cost_analysis.count_stage_work(stage) * runs),
                children=inner,
            )
            reports.append(measured)
        return reports

    def _describe_schedule(self, stage: ir.Stage) -> str:
        launch, loops = (
            self._launches.launches.get(id(stage)),
            listing.describe_schedule(stage, self._target),
        )
        if launch is None:
            return "unrolled into its loop" if isinstance(stage, ir.Kernel) else loops
        return f"{loops}; {format_count(launch.task_count, 'task')} of {launch.function_name}"

    def form(self, name: str) -> str:
        """The program as "graph", "rewritten", "stages", "loops", "llvm" or "assembly"."""
        module, target = self._lowered.module, self._target
        match name:
            case "graph":
                return repr(self._graph)
            case "rewritten":
                return repr(pipeline.rewrite_graph(self._graph, self._options))
            case "stages":
                return listing.format_program(self._program, target, self._caller)
            case "loops":
                return repr(module)
            case "llvm":
                return llvm_emitter.emit_llvm_text(module, target)
            case "assembly":
                return llvm_compile.compile_assembly(module, target)
        fix = f"Ask for one of {', '.join(map(repr, FORMS))}."
        raise make_error(ValueError, f"The compiler has no form called {name!r}.", fix=fix)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write a page with a timeline, a roofline plot, every stage and the first three forms."""
        slowest = {stage.number for stage in self._list_slowest_stages()}
        spans = [
            span for number, span in _make_timeline_spans(self._outermost, 0.0) if number in slowest
        ]
        points = [
            html.Point(str(x.number), x.title, x.work.operations, x.work.bytes, x.seconds)
            for x in self.stages
            if x.seconds and not any(inner.seconds for inner in x.children)
        ]
        listings = {f"The {name} form": self.form(name) for name in FORMS[:3]}
        html.write_page(
            path, [self._build_table(self.stages)], spans, points, self.limits, listings
        )

    def _list_slowest_stages(self) -> list[StageReport]:
        def get_sort_key(stage: StageReport) -> tuple[float, float]:
            return stage.seconds or 0.0, stage.work.operations

        slowest = sorted(self.stages, key=get_sort_key, reverse=True)[:_MAX_ROWS]
        return sorted(slowest, key=lambda stage: stage.number)

    def _build_table(self, stages: Sequence[StageReport]) -> Table:
        graph, lowered, limits = self._graph, self._lowered, self.limits
        io_bytes = [sum(t.nbytes for t in types) for types in (graph.in_types, graph.out_types)]
        temporary = lowered.arena_bytes + limits.threads * lowered.scratch_bytes
        notes = [
            f"Memory: {format_bytes(io_bytes[0])} of arguments, {format_bytes(io_bytes[1])} of "
            "results, "
            f"{format_bytes(temporary)} temporary.",
            f"Tracing took {format_duration(self.tracing_seconds)} and compiling "
            f"{format_duration(self.compiling_seconds)}.",
            _describe_limits(limits),
            self._describe_scaling(),
        ]
        if omitted_count := len(self.stages) - len(stages):
            notes.insert(0, f"Not shown: {format_count(omitted_count, 'faster stage')}.")
        title = (
            f"{self.description}: {format_duration(self.seconds)} per call, "
            f"{format_count(len(self.stages), 'stage')}"
        )
        columns = "#", "stage", "time", "memory", "rate", "of limit"
        return Table(title, columns, list(map(self._format_row, stages)), ["stage"], notes)

    def _format_row(self, stage: StageReport) -> list[str]:
        lines = list(map(str, stage.sources))
        if len(lines) > _MAX_SOURCE_LINES:
            lines[_MAX_SOURCE_LINES - 1 :] = [
                f"and {len(lines) - _MAX_SOURCE_LINES + 1} more lines"
            ]
        lines = ["· " * stage.depth + stage.title, *filter(None, [stage.schedule]), *lines]
        runs = [format_count(stage.runs, "run")] if stage.runs != 1 else []
        cells = [[str(stage.number)], lines, runs, [format_bytes(stage.memory)], [], []]
        if stage.seconds:
            total_seconds = sum(x.seconds or 0 for x in self._outermost)
            cells[2] = [
                format_duration(stage.seconds),
                f"{stage.seconds / total_seconds:.0%}",
                *runs,
            ]
            amounts = {"FLOP": stage.work.operations, "B": stage.work.bytes}
            cells[4] = [format_rate(n / stage.seconds, unit) for unit, n in amounts.items() if n]
        if utilization := stage.compute_utilization(self.limits):
            cells[5] = [f"{utilization[1]:.0%}", utilization[0]]
        return ["\n".join(cell) for cell in cells]

    def show(self) -> None:
        """Print the table, in colour on a terminal."""
        tables.print_tables([self._build_table(self._list_slowest_stages())], sys.stdout)

    def __str__(self) -> str:
        return tables.format_tables([self._build_table(self._list_slowest_stages())])

    def __repr__(self) -> str:
        return f"<Explanation of {self.description}>"


def _describe_limits(limits: Limits) -> str:
    bandwidths = ", ".join(
        f"{format_rate(rate, 'B')} on {format_bytes(n)}" for n, rate in limits.bandwidths
    )
    hardware = f"{format_count(limits.threads, 'thread')} of {limits.cpu}"
    return f"Limits on {hardware}: {format_rate(limits.peak, 'FLOP')} in float32; {bandwidths}."


def _time_call(
    code: Function, operands: Sequence[Any], donated: Sequence[int]
) -> tuple[Any, float]:
    operands = [
        Concrete(x.aval, allocator.copy_array(x.values)) if n in donated else x
        for n, x in enumerate(operands)
    ]
    start = time.perf_counter()
    outs = code(*operands)
    return outs, time.perf_counter() - start


def _warm_up_allocator(code: Function, operands: Sequence[Any], donated: Sequence[int]) -> None:
    """Call `code` and keep its memory pooled, as `jit` does, so later calls have no page faults."""
    allocated_bytes = allocator.get_allocated_bytes()
    results = _time_call(code, operands, donated)
    allocator.reserve(code, allocator.get_allocated_bytes() - allocated_bytes)
    del results  # Freed before the reservation, their blocks could be evicted from the pool.


def _flatten_stages(stages: Sequence[StageReport]) -> Iterator[StageReport]:
    for stage in stages:
        yield stage
        yield from _flatten_stages(stage.children)


def _make_timeline_spans(
    stages: Sequence[StageReport], start: float
) -> Iterator[tuple[int, html.Span]]:
    """Yield consecutive (stage number, span) pairs. All executions of a stage form one span."""
    for stage in stages:
        if stage.seconds:
            track = f"{stage.number}  {'· ' * stage.depth}{stage.title}"
            kind = "whole region" if stage.children else "kernel"
            yield stage.number, html.Span(track, kind, start, start + stage.seconds)
            yield from _make_timeline_spans(stage.children, start)
            start += stage.seconds


def explain(
    fun: Function, *, static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None, seconds: float = 0.3, show: bool = True,
) -> Callable[..., Explanation]:  # fmt: skip
    """Return a function that compiles `fun` as `jit` would, times each kernel, and prints a report.

    It runs `fun` repeatedly for about `seconds`, or only once if `fun` has effects. If `fun` is a
    `jit` function, its static arguments stay static, and it gets copies of its donated ones.

    >>> report = explain(lambda x: (x @ x).sum(0), show=False)(pnp.ones((64, 64)))
    >>> report.result.shape
    (64,)
    """
    description = describe_transform("explain", fun)
    inner = fun.fun if isinstance(fun, Jitted) else fun
    function = Traceable("explain", inner, static_argnums, static_argnames)
    if isinstance(fun, Jitted):
        function.static = replace(function.static, keys=function.static.keys | fun.static.keys)
        function.donated = fun.donated

    def run_explain(*args: Any, **kwargs: Any) -> Explanation:
        if tracing.trace is not EAGER:
            message = (
                f"{description} runs the function, so it cannot be inside "
                f"{tracing.trace.description}."
            )
            raise make_error(TypeError, message, fix="Put explain outermost: explain(grad(f))(x).")
        explanation = Explanation(Arguments(function, args, kwargs), seconds)
        if show:
            explanation.show()
        return explanation

    return run_explain
