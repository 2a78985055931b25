"""The CPU backend: loads machine code from the disk cache, or compiles it on a miss."""

import math
from dataclasses import replace

from pullback.backends.cpu.parallel_compile import ParallelCompiler
from pullback.compiler.backend import Backend
from pullback.compiler.cache_key import compute_digest
from pullback.compiler.options import CompileOptions
from pullback.core.devices import Executable, MemoryAnalysis
from pullback.core.graph import Graph
from pullback.core.settings import active
from pullback.loops import host
from pullback.runtime import disk_cache, state
from pullback.runtime import executable as runtime


class CpuBackend(Backend):
    def get_options(self) -> CompileOptions:
        return CompileOptions(host.get_current_target(), state.get_num_threads())

    def build_executable(self, graph: Graph, options: CompileOptions) -> tuple[Executable, int]:
        code, interface = _load_or_compile(graph, options)
        byte_count = sum(map(len, code)) + sum(x.nbytes for x in interface.constants.values())
        return runtime.load(code, interface), byte_count

    def analyze_memory(self, graph: Graph, donated_inputs: tuple[int, ...]) -> MemoryAnalysis:
        """Return the memory that the executable of `graph` needs, from its memory plan."""
        options = replace(self.get_options(), donated_inputs=donated_inputs)
        code, interface = _load_or_compile(graph, options)
        results = zip(interface.results, interface.forwarded)
        scratch_bytes = options.thread_count * interface.scratch_bytes
        return MemoryAnalysis(
            argument_size_in_bytes=sum(x.nbytes for x in interface.arguments),
            output_size_in_bytes=sum(y.nbytes for y in interface.results),
            alias_size_in_bytes=sum(y.nbytes for y, argument in results if argument >= 0),
            temp_size_in_bytes=interface.arena_bytes + scratch_bytes,
            generated_code_size_in_bytes=sum(map(len, code)),
        )


BACKEND = CpuBackend()


def _load_or_compile(
    graph: Graph, options: CompileOptions
) -> tuple[list[bytes], runtime.Interface]:
    target = options.target
    digest = compute_digest(graph) if disk_cache.get_cache_directory() else None
    graph_entry = digest and disk_cache.Entry("graph", digest.text, options, active.settings)
    if digest and graph_entry and (contents := graph_entry.read()):
        return digest.deserialize(contents)  # type: ignore[no-any-return]

    with ParallelCompiler(target, max_workers=options.thread_count - 1) as compiler:
        if not state.compile_runtime.cache_info().currsize:
            compiler.submit_job(state.compile_runtime, math.inf)
        from pullback.backends.cpu import (
            pipeline,  # Imported lazily: a disk cache hit does not need it.
        )

        program = pipeline.build_stages(graph, options)
        interface = pipeline.emit_program(graph, program, target, compiler)
        # Import SciPy while LLVM compiles in the background.
        interface.get_imports()
        objects = compiler.collect_objects()
    contents = digest.serialize((objects, interface)) if digest else None
    if graph_entry and contents:
        graph_entry.write(contents)
    if len(objects) > 1 or not contents:  # Another program rarely shares an only partition.
        compiler.write_cache_entries()
    return objects, interface
