"""Run LLVM on a program's first kernels while Python is still emitting the later ones.

The functions are compiled in partitions, each of which is an entry of the disk cache. A kernel's
symbol and the partitions' boundaries depend on the kernels' contents, and not on their positions.
So an edited program has the same partitions, except for those around the kernels that changed.
"""

import bisect
import contextlib
import hashlib
import string
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from pullback.backends.cpu import tuning
from pullback.loops.ir import Module
from pullback.loops.llvm_compile import compile_object
from pullback.loops.llvm_emitter import Definition, emit_definition, format_module
from pullback.loops.target import Target
from pullback.runtime import disk_cache


@dataclass
class _Partition:
    text: str
    is_optimized: bool
    cache_entry: disk_cache.Entry | None
    """The entry to write once it is compiled, or None if `code` was read from the cache."""
    code: bytes | None


def _estimate_cost(definitions: list[Definition]) -> float:
    """Return the time that LLVM takes for `definitions`, in optimized lines."""
    return sum(
        (x.line_count + tuning.FUNCTION_OVERHEAD_LINES)
        * (1 if x.is_optimized else tuning.UNOPTIMIZED_COST_RATIO)
        for x in definitions
    )


class ParallelCompiler:
    """Compiles a module to object files incrementally. Partitioning depends only on its text."""

    def __init__(self, target: Target, max_workers: int) -> None:
        self.target, self.max_workers = target, min(max_workers, tuning.MAX_COMPILE_WORKERS)
        self.workers: list[threading.Thread] = []
        self.emitted_names: set[str] = set()
        self.symbols: set[str] = set()
        self.optimized: list[Definition] = []
        self.unoptimized: list[Definition] = []
        """The functions that belong to no partition yet."""
        self.partitions: list[_Partition] = []
        self.pending_jobs: list[tuple[float, Callable[[], object]]] = []
        """Sorted by cost. The longest runs first, so that all threads finish at about one time."""
        self.jobs_lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self.jobs_lock:
            self.pending_jobs.clear()
        self._join_workers()

    def add_function(self, module: Module, name: str) -> str:
        """Emit the completed function `name`, and return the symbol by which to call it."""
        self.emitted_names.add(name)
        kind, function = name.rstrip(string.digits), module.functions[name]
        definition = emit_definition(kind, function, self.target)
        function.body.clear()  # Its memory is reused while it is still in cache.
        digest = hashlib.sha256(definition.text.encode()).hexdigest()
        if (symbol := f"{kind}_{digest[:32]}") not in self.symbols:
            self.symbols.add(symbol)
            self._add_definition(definition.rename(symbol), int(digest[-4:], 16) / 16**4)
        return symbol

    def finish_module(self, module: Module) -> None:
        """Emit the remaining functions of `module`, and submit the last partitions."""
        for name, function in module.functions.items():
            if name not in self.emitted_names:
                self._add_definition(emit_definition(name, function, self.target), 1)
        if _estimate_cost(self.unoptimized) < tuning.MIN_UNOPTIMIZED_PARTITION_LINES:
            self.optimized, self.unoptimized = self.optimized + self.unoptimized, []
        if not self.partitions:  # A small program does not justify a thread and its heap.
            self.max_workers = 0
        self._submit_partition(self.optimized)
        self._submit_partition(self.unoptimized)

    def collect_objects(self) -> list[bytes]:
        """Run pending jobs and return the object files. Failed partitions are recompiled on the
        calling thread, so that their errors are raised there.
        """
        self._run_pending_jobs()
        self._join_workers()
        return list(map(self._compile_partition, self.partitions))

    def write_cache_entries(self) -> None:
        """Store the compiled partitions. A worker would wait for the GIL after each system call."""
        for partition in self.partitions:
            if partition.cache_entry and partition.code:
                partition.cache_entry.write(partition.code)

    def _add_definition(self, definition: Definition, quantile: float) -> None:
        """Add `definition` to a partition. `quantile` is a hash of it, from 0 to 1."""
        cost, mean_cost = _estimate_cost([definition]), tuning.MEAN_PARTITION_LINES
        if cost >= mean_cost:
            self._submit_partition([definition])
            return
        partition = self.optimized if definition.is_optimized else self.unoptimized
        partition.append(definition)
        # The first partitions are small, so that the workers start early.
        max_cost = min(tuning.FIRST_PARTITION_LINES << len(self.partitions), 2 * mean_cost)
        if quantile < cost / mean_cost or _estimate_cost(partition) >= max_cost:
            self._submit_partition(partition)

    def _submit_partition(self, definitions: list[Definition]) -> None:
        """Move `definitions` to a new partition, and queue it unless the disk cache has it."""
        if not definitions:
            return
        text, is_optimized = (
            format_module(definitions, self.target),
            any(x.is_optimized for x in definitions),
        )
        cost = _estimate_cost(definitions)
        definitions.clear()
        entry = disk_cache.Entry("partition", text, self.target)
        code = entry.read()
        partition = _Partition(text, is_optimized, None if code else entry, code)
        self.partitions.append(partition)
        if not code:
            self.submit_job(lambda: self._compile_partition(partition), cost)

    def _compile_partition(self, partition: _Partition) -> bytes:
        if partition.code is None:
            partition.code = compile_object(
                partition.text, self.target, concurrent=True, optimize=partition.is_optimized
            )
        return partition.code

    def submit_job(self, job: Callable[[], object], cost: float = 0) -> None:
        """Queue `job` for a worker, best effort. A caller that needs its result must also call
        it.
        """
        with self.jobs_lock:
            bisect.insort(self.pending_jobs, (cost, job), key=lambda pair: pair[0])
        if sum(worker.is_alive() for worker in self.workers) < self.max_workers:
            with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
                (worker := threading.Thread(target=self._run_pending_jobs)).start()
                self.workers.append(worker)

    def _run_pending_jobs(self) -> None:
        with contextlib.suppress(Exception):
            while True:
                with self.jobs_lock:
                    _, job = self.pending_jobs.pop()
                job()

    def _join_workers(self) -> None:
        for worker in self.workers:
            worker.join()
