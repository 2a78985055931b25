"""`shard_map`: a function of global arrays, defined by its per-device computation on blocks."""

import functools
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from pullback.control.call import Call
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.staging import trace_graph
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.tuples import merge, partition
from pullback.core.types import Shape
from pullback.primitives.sharding import ShardingSpec, shard_array, unshard_array
from pullback.runtime.mpi import launcher
from pullback.sharding import (
    AbstractMesh,
    NamedSharding,
    PartitionSpec,
    get_mesh,
    to_process_mesh,
    typeof,
)
from pullback.transforms.arguments import (
    FlattenedFunction,
    Function,
    as_arrays,
    broadcast_to_leaves,
    check_result_values,
    describe_transform,
    list_named_arguments,
    list_named_leaves,
    wraps_function,
)
from pullback.transforms.spmd_map import (
    Block,
    assemble_shards,
    map_over_logical_devices,
    run_spmd,
    stack_shards,
)

Spec = PartitionSpec | None


def shard_map(
    f: Function | None = None, /, *, out_specs: Any, in_specs: Any = ...,
    mesh: AbstractMesh | None = None, axis_names: Collection[Hashable] = (),
    check_vma: bool = True,
) -> Function:  # fmt: skip
    """Map `f` over per-device blocks of the arguments. Its collectives name the axes of `mesh`.

    The specs say which mesh axes partition which axes of each argument and result. Along the other
    axes of the mesh, the value is replicated. An argument whose spec is None is passed unchanged.
    `check_vma` verifies that of the results, and makes `grad` inside `f` sum over the processes
    that share its argument. `f` is traced at every call, so call it under `jit`.

    >>> mesh = make_mesh((device_count(),), ("i",))
    >>> total = lambda x: lax.psum(x.sum(), "i")
    >>> shard_map(total, mesh=mesh, in_specs=P("i"), out_specs=P())(pnp.arange(4)).item()
    6
    """
    if f is None:
        return functools.partial(
            shard_map, out_specs=out_specs, in_specs=in_specs, mesh=mesh, axis_names=axis_names,
            check_vma=check_vma,
        )  # fmt: skip
    description = describe_transform("shard_map", f)
    in_specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs

    @wraps_function(f)
    def call_sharded(*args: PyTree) -> PyTree:
        return _ShardMapCall(f, description, mesh or get_mesh(), axis_names, check_vma)(
            args, in_specs, out_specs
        )

    return call_sharded


def smap(
    f: Function | None = None, /, *, in_axes: Any, out_axes: Any, axis_name: Hashable
) -> Function:
    """Like `shard_map` over the axis `axis_name` of the current mesh, with `vmap`'s axes."""
    if f is None:
        return functools.partial(smap, in_axes=in_axes, out_axes=out_axes, axis_name=axis_name)

    def make_spec(axis: int | None) -> PartitionSpec:
        if axis is not None and axis < 0:
            raise make_error(ValueError, f"smap needs non-negative axes, but got {axis}.")
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, axis_name)

    in_specs, out_specs = tree.tree_map(make_spec, (in_axes, out_axes), is_leaf=lambda x: x is None)
    return shard_map(f, in_specs=in_specs, out_specs=out_specs, axis_names={axis_name})


class _ShardMapCall:
    """One call of a mapped function."""

    def __init__(
        self,
        f: Function,
        description: str,
        mesh: AbstractMesh,
        names: Collection[Hashable],
        checked: bool,
    ) -> None:
        if mesh.empty:
            raise make_error(
                ValueError, f"{description} has no mesh.", fix="Pass mesh=, or call set_mesh."
            )
        if not {*names} <= {*mesh.axis_names}:
            message = f"{description} has the axis_names {names}, but its mesh is {mesh}."
            raise make_error(ValueError, message, fix="List only the mesh's axes, or none for all.")
        self.f, self.description, self.mesh, self.check_vma = f, description, mesh, checked
        self.names = [name for name in mesh.axis_names if not names or name in names]
        self.is_logical = mesh.size > 1 and not launcher.world
        """Whether the mesh is of several devices in this process, whose shards are stacked."""

    def __call__(self, args: tuple[PyTree, ...], in_specs: Any, out_specs: Any) -> PyTree:
        leaves, in_tree = tree.flatten(args)
        specs = (
            list(map(self.infer_spec, leaves))
            if in_specs is ...
            else self.broadcast_specs(in_specs, in_tree, "in_specs")
        )
        get_named_arguments = functools.partial(list_named_arguments, self.f, args, {})
        is_array = [spec is not None for spec in specs]
        static, array_leaves = partition(is_array, leaves)
        arrays = as_arrays(
            array_leaves,
            self.description,
            get_named_arguments,
            "To pass it as it is, make its spec None.",
        )
        labels = [
            name for name, _ in partition(is_array, list_named_leaves(get_named_arguments()))[1]
        ]
        shapes = [x.shape for x in arrays]
        layouts = list(map(self.make_sharding_spec, partition(is_array, specs)[1], shapes, labels))
        flat = FlattenedFunction(self.f, in_tree, self.description)

        def call_on_global_arrays(*xs: Array) -> list[Array]:
            blocks = [
                Block(self.split_argument(x, layout), layout.names)
                for x, layout in zip(xs, layouts)
            ]
            f = lambda *blocks: flat(*merge(is_array, static, blocks))
            run_map = map_over_logical_devices if self.is_logical else run_spmd
            process_mesh = to_process_mesh(self.mesh)
            outs = run_map(f, process_mesh, self.names, blocks, self.description, self.check_vma)
            named_results = list_named_leaves(
                [("result", flat.out_tree.unflatten(y.value for y in outs))]
            )
            result_specs = self.broadcast_specs(out_specs, flat.out_tree, "out_specs")
            return list(
                map(self.join_result, outs, result_specs, [name for name, _ in named_results])
            )

        graph, captured = trace_graph(
            call_on_global_arrays, [x.aval for x in arrays], self.description
        )
        return check_result_values(
            flat.out_tree.unflatten(Call(graph).bind(*captured, *arrays)), self.description
        )

    def infer_spec(self, x: Any) -> PartitionSpec:
        """Return the spec in the type of `x`, which records only explicit mesh axes."""
        if self.is_logical and {*self.names} <= {*self.mesh.explicit_axes}:
            partitions = typeof(x).sharding.spec.mesh_axes  # type: ignore[attr-defined]
            return PartitionSpec(*([n for n in p if n in self.names] for p in partitions))
        if self.mesh.size > 1:
            message = (
                f"{self.description} needs in_specs: a type does not say how an array is divided."
            )
            raise make_error(
                TypeError, message, fix=f"Pass in_specs, such as P({self.names[0]!r})."
            )
        return PartitionSpec()

    def split_argument(self, x: Array, layout: ShardingSpec) -> Array:
        return stack_shards(x, layout) if self.is_logical else shard_array(x, layout, self.names)

    def broadcast_specs(self, specs: Any, treedef: PyTreeDef, name: str) -> Sequence[Spec]:
        """Broadcast the prefix pytree `specs` to one spec per leaf of `treedef`."""
        if not all(isinstance(x, PartitionSpec) for x in tree.leaves(specs)):
            message = f"{self.description} needs PartitionSpecs in {name}, but got {specs!r}."
            raise make_error(
                TypeError, message, fix=f"Write P({self.names[0]!r}), or P() to replicate."
            )
        fix = "Give one spec for all, or one for each."
        return broadcast_to_leaves(specs, treedef, self.description, name, fix)

    def make_sharding_spec(
        self, spec: Spec, shape: Shape, label: str, is_global: bool = True
    ) -> ShardingSpec:
        sharding = NamedSharding(self.mesh, spec or PartitionSpec())
        layout = sharding.make_sharding_spec(shape, f"`{label}`", is_global)
        if not {*layout.names} <= {*self.names}:
            message = f"{self.description} maps over {self.names}, but has {spec} for `{label}`."
            raise make_error(ValueError, message, fix="List those axes in axis_names too.")
        return layout

    def join_result(self, y: Block, spec: Spec, label: str) -> Array:
        shard_shape = y.value.shape[len(y.varying_axes) * self.is_logical :]
        layout = self.make_sharding_spec(spec, shard_shape, label, is_global=False)
        unreduced_axes = [repr(name) for name in y.varying_axes if name not in layout.names]
        if unreduced_axes and self.check_vma:
            raise make_error(
                ValueError,
                f"{self.description} has the spec {spec} for `{label}`, which varies along "
                f"{unreduced_axes[0]}.",
                fix=f"Name {unreduced_axes[0]} in its spec, or reduce it with psum or pmean.\n"
                "If you know that it is the same on every device, pass check_vma=False.",
            )
        if self.is_logical:
            sharding = NamedSharding(self.mesh, spec or PartitionSpec())
            return sharding.shard_array(assemble_shards(y, layout))
        return unshard_array(y.value, layout, self.names)
