"""SPMD execution of a function on per-device blocks, for `pmap` and `shard_map`."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.staging import FlatFunction, trace_graph
from pullback.core.tracing import tracing, use_trace
from pullback.core.tuples import invert_permutation, merge, partition
from pullback.core.types import Shape
from pullback.interpreters.batching import BatchTrace, batch
from pullback.primitives.collectives import DeviceAxis, ProcessAxis, squeeze_mapped_axis
from pullback.primitives.shapes import broadcast_to, expand_dims, move_axis, reshape, transpose
from pullback.primitives.sharding import ProcessMesh, ShardingSpec, shard_array, unshard_array
from pullback.primitives.slices import take_range
from pullback.runtime.mpi import launcher
from pullback.transforms.arguments import FlattenedFunction, Function, wraps_function
from pullback.transforms.vmap import vmap


class Block(NamedTuple):
    """A process-local value, and the mesh axes along which it may vary."""

    value: Array
    varying_axes: Collection[Hashable]


def run_spmd(
    f: FlatFunction, mesh: ProcessMesh, names: Sequence[Hashable], args: Sequence[Block],
    description: str, checked: bool,
) -> list[Block]:  # fmt: skip
    """Apply `f` to the local blocks `args`. Its collectives may span the axes `names` of `mesh`.

    Arrays that `f` captures are replicated, so their cotangents are summed over the processes.
    """
    axes = [
        ProcessAxis(1, name, replica_groups=mesh.make_replica_groups([name]), check_vma=checked)
        for name in names
    ]
    _check_axes_disjoint(axes, description)
    varies: list[Collection[Hashable]] = []

    def map_blocks(*values: Array) -> list[Array]:
        blocks = [
            Block(expand_dims(x, range(len(arg.varying_axes))), arg.varying_axes)
            for x, arg in zip(values, args)
        ]
        outs = _map_over_axes(axes, f, blocks, description)
        varies.extend(y.varying_axes for y in outs)
        return [reshape(y.value, y.value.shape[len(y.varying_axes) :]) for y in outs]

    graph, captured = trace_graph(map_blocks, [x.value.aval for x in args], description)
    outs = graph(*[pass_replicated(x, mesh, names) for x in captured], *[x.value for x in args])
    return list(map(Block, outs, varies))


def pass_replicated(
    x: Array,
    mesh: ProcessMesh,
    names: Sequence[Hashable],
    boundary_op: Callable[..., Array] = shard_array,
) -> Array:
    """Pass the replicated array `x` into a map, or out of it if `boundary_op` is
    `unshard_array`.
    """
    return boundary_op(x, ShardingSpec(mesh, ((),) * x.ndim), names)


def _map_over_axes(
    axes: Sequence[DeviceAxis], f: FlatFunction, args: Sequence[Block], description: str
) -> list[Block]:
    """Apply `f` under one `vmap` per axis. An unbatched result does not vary along that axis.

    Each argument and result has a leading axis for each of its `varying_axes`, in `axes` order.
    """
    if not axes:
        return [Block(y, ()) for y in f(*[x.value for x in args])]
    axis, inner = axes[0], list[Block]()

    def map_inner_axes(*values: Array) -> list[Array]:
        blocks = [Block(x, arg.varying_axes) for x, arg in zip(values, args)]
        inner.extend(_map_over_axes(axes[1:], f, blocks, description))
        return [y.value for y in inner]

    dims = [0 if axis.name in x.varying_axes else None for x in args]
    outs, dims = batch(map_inner_axes, axis, [x.value for x in args], dims, description)
    return [
        Block(y, block.varying_axes)
        if dim is None
        else Block(move_axis(y, dim, 0), (axis.name, *block.varying_axes))
        for y, dim, block in zip(outs, dims, inner)
    ]


def map_over_logical_devices(
    f: FlatFunction, mesh: ProcessMesh, names: Sequence[Hashable], args: Sequence[Block],
    description: str, checked: bool,
) -> list[Block]:  # fmt: skip
    """Like `run_spmd` within one process, on the results of `stack_shards`."""
    axes = [DeviceAxis(mesh.count_processes([name]), name, check_vma=checked) for name in names]
    return _map_over_axes(axes, f, args, description)


def _factor_axes(spec: ShardingSpec, shard_shape: Shape) -> tuple[list[int], list[int]]:
    """Return the global shape with each axis factored into its mesh axes and a shard's axis.

    Also return the permutation that moves the mesh axes to the front, in mesh order.
    """
    sizes, ranks = list[int](), list[int]()
    for axis, (names, size) in enumerate(zip(spec.partitions, shard_shape)):
        sizes += [*(spec.mesh.count_processes([name]) for name in names), size]
        ranks += [*map(spec.mesh.names.index, names), len(spec.mesh.names) + axis]
    return sizes, sorted(range(len(ranks)), key=ranks.__getitem__)


def stack_shards(x: Array, spec: ShardingSpec) -> Array:
    """Return all shards of `x`, with a leading axis for each mesh axis that `spec` names."""
    sizes, order = _factor_axes(spec, spec.get_shard_shape(x.shape))
    return transpose(reshape(x, sizes), order)


def assemble_shards(stack: Block, spec: ShardingSpec) -> Array:
    """Invert `stack_shards`. Along a mesh axis that `spec` omits, it takes the first shard."""
    x, axis = stack.value, 0
    for name in spec.mesh.names:
        if name in spec.names:
            x, axis = x if name in stack.varying_axes else expand_dims(x, [axis]), axis + 1
        elif name in stack.varying_axes:
            x = squeeze_mapped_axis(take_range(x, axis, range(1)), axis)
    sizes, order = _factor_axes(spec, shard_shape := x.shape[axis:])
    x = transpose(broadcast_to(x, [sizes[i] for i in order]), invert_permutation(order))
    return reshape(x, spec.get_global_shape(shard_shape))


def _check_axes_disjoint(axes: Sequence[ProcessAxis], description: str) -> None:
    outer_axes = [axis for axis in tracing.trace.axes if isinstance(axis, ProcessAxis)]
    for outer_axis, new_axis in (
        (outer_axis, new_axis) for outer_axis in outer_axes for new_axis in axes
    ):
        if any(
            len({*a} & {*b}) > 1
            for a in outer_axis.replica_groups.name
            for b in new_axis.replica_groups.name
        ):
            message = (
                f"{description} maps over processes that the axis {outer_axis.name!r} already maps "
                "over."
            )
            raise make_error(
                ValueError, message, fix="Use vmap within a process, or a mesh of two axes."
            )


def map_over_processes(
    fun: Function, in_axes: Any, out_axes: Any, name: Hashable, size: int | None,
    processes: tuple[int, ...], description: str,
) -> Function:  # fmt: skip
    """Map `fun` over `processes`. A `vmap` of size 1 removes and restores the local axis."""
    mesh, process_count = (
        ProcessMesh((name,), (len(processes),), processes),
        launcher.process_count(),
    )
    if sorted(processes) != list(range(process_count)) or size not in (None, process_count):
        message = (
            f"{description} must map over all {process_count} devices, or only over this process's."
        )
        raise make_error(ValueError, message, fix="Leave out `devices` and `axis_size`.")

    @wraps_function(fun)
    def call_on_local_example(*args: Any, **kwargs: Any) -> Any:
        local_trace = tracing.trace
        assert isinstance(local_trace, BatchTrace)
        if local_trace.axis.size != 1:
            raise make_error(
                ValueError,
                f"{description} needs mapped axes of size 1, but got {local_trace.axis.size}.",
                fix="Each process has one device. Pass its part with a new axis, as in x[None].",
            )
        leaves, in_tree = tree.flatten((args, kwargs))
        values, dims = local_trace.split(leaves)
        is_mapped = [dim is not None for dim in dims]
        flat = FlattenedFunction(lambda args, kwargs: fun(*args, **kwargs), in_tree, description)
        f = lambda *xs: flat(*merge(is_mapped, partition(is_mapped, values)[0], xs))
        with use_trace(local_trace.parent):
            blocks = [
                Block(squeeze_mapped_axis(x, d), [name])
                for x, d in zip(values, dims)
                if d is not None
            ]
            outs = run_spmd(f, mesh, [name], blocks, description, checked=False)
            # `vmap` reports mismatched `out_axes`.
            leaf_out_axes = tree.broadcast_prefix(
                out_axes, flat.out_tree, lambda axis: axis is None
            )
            results = [
                pass_replicated(y, mesh, [name], unshard_array)
                if out_axis is None and not varies
                else local_trace.join(expand_dims(y, [0]), 0)
                for (y, varies), out_axis in zip(outs, leaf_out_axes or [0] * len(outs))
            ]
        return flat.out_tree.unflatten(results)

    return vmap(call_on_local_example, in_axes, out_axes, axis_size=size and 1)
