"""Executables of global arrays, in which each process computes its own shards."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from pullback.compiler import cache
from pullback.compiler.options import CompileOptions
from pullback.compiler.spmd.collective_call import CollectiveCall
from pullback.compiler.spmd.collective_combiner import lower_collectives, summarize_types
from pullback.compiler.spmd.partitioner import Shardings, partition_graph
from pullback.compiler.spmd.replication import find_replicated_inputs
from pullback.compiler.spmd.sharded_array import (
    ShardedArray,
    check_replicated,
    get_local_shards,
    get_shardings,
    wrap_local_shards,
)
from pullback.core import hooks, settings
from pullback.core.array import Array, Concrete
from pullback.core.devices import Executable
from pullback.core.graph import Graph
from pullback.core.tracing import EAGER, use_trace
from pullback.runtime.mpi import launcher
from pullback.runtime.mpi.communicator import compute_signature

Code = Callable[..., Any]
_REPLICATION_FIX = (
    "Arguments with in_axes=None, whole arrays passed to shard_map, and captured arrays must be\n"
    "identical in every process. Use one seed, or multihost_utils.broadcast_one_to_all.\n"
    "Pass per-process data along a mapped axis, or with make_array_from_process_local_data."
)


def build_local_graph(graph: Graph, args: Sequence[Array] = ()) -> tuple[Graph, Shardings]:
    """Return this process's graph for the local shards of `args`, and its outputs' shardings."""
    shardings = get_shardings(args) or [None] * len(graph.inputs)
    with (
        use_trace(EAGER),
        settings.override(debug_nans=False, narrow_64=False, default_device=None),
    ):
        local_graph, out_shardings = partition_graph(graph, shardings)
        return lower_collectives(
            local_graph, _format_program_name(f"{graph}{list(shardings)}")
        ), out_shardings


def _format_program_name(text: str) -> str:
    # Functions, such as a checkpoint's policy, print with their addresses.
    return f"program {compute_signature(re.sub(r'0x[0-9a-f]+', '', text)):014x}"


def _check_replicated_arguments(graph: Graph, local_graph: Graph, args: Sequence[Array]) -> None:
    """Raise if the replicated `args` of `graph` differ between processes, on its first call."""
    replicated = [args[i] for i in find_replicated_inputs(graph) if type(args[i]) is Concrete]
    if not replicated or not launcher.world:
        return
    if any(isinstance(node.primitive, CollectiveCall) for node in local_graph.list_all_nodes()):
        name = _format_program_name(f"{graph}{list(get_shardings(args))}")
    else:  # Without messages, each process may have its own batch size and scalar constants.
        operations = sorted({node.primitive.name for node in graph.list_all_nodes()})
        name = _format_program_name(f"{operations}{[x.aval for x in replicated]}")
    if name not in launcher.world.checked_programs:
        launcher.world.check_consensus(
            f"the first call of {name}, which replicates {summarize_types(replicated)}"
        )
        check_replicated(replicated, ValueError, _REPLICATION_FIX)
        launcher.world.checked_programs.add(name)


class SpmdExecutable:
    """`graph` as a function of global arrays, compiled once per combination of input shardings."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.types = graph, graph.in_types
        self.variants: dict[Shardings, tuple[Code, Shardings]] = {}

    def __call__(self, *args: Any) -> Any:
        if not (variant := self.variants.get(shardings := get_shardings(args))):
            if [
                x.aval if type(x) in (Concrete, ShardedArray) else None for x in args
            ] != self.types:
                return NotImplemented
            local_graph, out_shardings = build_local_graph(self.graph, args)
            _check_replicated_arguments(self.graph, local_graph, args)
            code = hooks.listener.compile_function(
                "this process's part", local_graph, hooks.cpu.compile
            )
            variant = self.variants[shardings] = code, out_shardings if any(out_shardings) else ()
        run, out_shardings = variant
        outs = run(*get_local_shards(args))
        return (
            wrap_local_shards(outs, out_shardings)
            if out_shardings and outs is not NotImplemented
            else outs
        )


def compile_spmd(graph: Graph, options: CompileOptions) -> Executable:
    """Return `graph` as a function of sharded arrays. Each sharding compiles at its first call."""
    key = SpmdExecutable, graph, options
    if not (executable := cache.programs.get(key)):
        cache.programs.put(
            key, executable := SpmdExecutable(graph), cache.estimate_memory_usage(graph)
        )
    return executable
