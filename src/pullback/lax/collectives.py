"""Collective operations over a named axis of `vmap`, `pmap` or `shard_map`."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from pullback.core import dtypes, tree
from pullback.core.array import Array, as_array, from_numpy
from pullback.core.errors import make_error
from pullback.core.tree import PyTree
from pullback.core.types import as_axis
from pullback.primitives import varying_axes
from pullback.primitives.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    AxisIndex,
    Permute,
    ReduceScatter,
    find_axis,
    take_rows,
)
from pullback.primitives.elementwise import convert, where
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import move_axis, reshape

__all__ = [
    "all_gather", "all_to_all", "axis_index", "axis_size", "pbroadcast", "pcast", "pmax", "pmean",
    "pmin", "ppermute", "pshuffle", "psum", "psum_scatter", "pswapaxes",
]  # fmt: skip

type Groups = Sequence[Sequence[int]] | None


class _Communicator:
    """The participants in a collective: all ranks along the named axes, or those in one of
    `groups`.
    """

    def __init__(self, function_name: str, axis_name: Hashable, groups: Groups = None) -> None:
        names = axis_name if isinstance(axis_name, (tuple, list)) else [axis_name]
        self.function_name, self.axes = function_name, list(map(find_axis, names))
        self.size = math.prod(axis.size for axis in self.axes)
        self.groups = None
        if groups is not None:
            members = sorted(i for group in groups for i in group)
            if members != list(range(self.size)) or len(set(map(len, groups))) != 1:
                message = (
                    f"{function_name} has axis_index_groups={groups} for an axis of size "
                    f"{self.size}."
                )
                raise make_error(
                    ValueError, message, fix="Partition the indices into equal groups."
                )
            self.groups, self.size = np.array(groups, np.int32), len(groups[0])
        self.single_axis = self.axes[0] if len(self.axes) == 1 and groups is None else None
        """The named axis, if there is one and no groups. Otherwise collectives use all-gather and
        indexing.
        """

    def get_global_index(self) -> Array:
        """Return the caller's row-major index over all the named axes."""
        linear_index, *minor_indices = [AxisIndex(axis)() for axis in self.axes]
        for axis, index in zip(self.axes[1:], minor_indices):
            linear_index = linear_index * axis.size + index
        return linear_index

    def lookup_entry(self, table: Sequence[int] | np.ndarray) -> Array:
        """Return `table[i]`, where `i` is the caller's global index."""
        return take_rows(from_numpy(np.asarray(table, np.int32)), self.get_global_index())

    def get_group_rank(self) -> Array:
        """Return the caller's index within its group."""
        if self.groups is None:
            return self.get_global_index()
        return self.lookup_entry(np.argsort(self.groups, axis=None) % self.size)

    def all_gather(self, x: Array) -> Array:
        gathered = x
        for axis in reversed(self.axes):
            gathered = AllGather(axis)(gathered)
        gathered = reshape(gathered, (math.prod(axis.size for axis in self.axes), *x.shape))
        if self.groups is None:
            return gathered
        return take_rows(
            gathered,
            self.lookup_entry(self.groups[np.argsort(self.groups, axis=None) // self.size]),
        )

    def all_reduce(self, x: Array) -> Array:
        x = _promote_bool(x)
        if self.groups is not None:
            return reduce("add", self.all_gather(x), [0])
        for axis in self.axes:
            x = AllReduce(axis)(x)
        return x

    def mark_varying(self, x: Array) -> Array:
        return varying_axes.mark_varying(x, [axis.name for axis in self.axes])

    def split_chunks(self, x: Array, axis: int, tiled: bool) -> Array:
        """Split `x` along `axis` into one chunk per participant, stacked on a new leading axis."""
        axis = as_axis(axis, x.ndim)
        length = x.shape[axis]
        if length % self.size if tiled else length != self.size:
            raise make_error(
                ValueError,
                f"{self.function_name} cannot split axis {axis} of {x.aval} among {self.size} "
                "examples.",
                fix=f"Its size must be {self.size}, or with tiled=True a multiple of that.",
            )
        if tiled:
            x = reshape(x, (*x.shape[:axis], self.size, length // self.size, *x.shape[axis + 1 :]))
        return move_axis(x, axis, 0)

    def map_leaves(self, f: Callable[[Array], Array], x: PyTree) -> PyTree:
        return tree.tree_map(lambda leaf: f(as_array(leaf, self.function_name)), x)


def _promote_bool(x: Array) -> Array:
    return convert(x, dtypes.int32) if x.dtype == dtypes.bool_ else x


def _join_chunks(chunks: Array, axis: int, tiled: bool) -> Array:
    """Stack the leading-axis slices of `chunks` along `axis`, or concatenate them if `tiled`."""
    axis = as_axis(axis, chunks.ndim - tiled)
    x = move_axis(chunks, 0, axis)
    if not tiled:
        return x
    return reshape(x, (*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))


def axis_size(axis_name: Hashable) -> int:
    """Return the size of the named axis, or the product of the sizes of a tuple of axes."""
    return _Communicator("axis_size", axis_name).size


def axis_index(axis_name: Hashable) -> Array:
    """Return the caller's index along the named axis, or its row-major index over a tuple of
    axes.
    """
    return _Communicator("axis_index", axis_name).get_global_index()


def psum(x: PyTree, axis_name: Hashable, *, axis_index_groups: Groups = None) -> PyTree:
    """Sum `x` over the named axis. The sum of a Python scalar is a Python scalar."""
    comm = _Communicator("psum", axis_name, axis_index_groups)
    sum_leaf = lambda x: (
        x * comm.size if isinstance(x, (int, float)) else comm.map_leaves(comm.all_reduce, x)
    )
    return tree.tree_map(sum_leaf, x)


def pmean(x: PyTree, axis_name: Hashable, *, axis_index_groups: Groups = None) -> PyTree:
    """The mean of `x` over the named axis."""
    comm = _Communicator("pmean", axis_name, axis_index_groups)
    return comm.map_leaves(lambda leaf: comm.all_reduce(leaf) / comm.size, x)


def pmax(x: PyTree, axis_name: Hashable, *, axis_index_groups: Groups = None) -> PyTree:
    """The maximum of `x` over the named axis. Unlike JAX's, it is differentiable."""
    comm = _Communicator("pmax", axis_name, axis_index_groups)
    return comm.map_leaves(lambda leaf: reduce("max", comm.all_gather(leaf), [0]), x)


def pmin(x: PyTree, axis_name: Hashable, *, axis_index_groups: Groups = None) -> PyTree:
    """The minimum of `x` over the named axis. Unlike JAX's, it is differentiable."""
    comm = _Communicator("pmin", axis_name, axis_index_groups)
    return comm.map_leaves(lambda leaf: reduce("min", comm.all_gather(leaf), [0]), x)


def all_gather(
    x: PyTree, axis_name: Hashable, *, axis_index_groups: Groups = None, axis: int = 0,
    tiled: bool = False, to: str = "varying",
) -> PyTree:  # fmt: skip
    """Gather `x` over the named axis, stacked along `axis`, or concatenated if `tiled`."""
    comm = _Communicator("all_gather", axis_name, axis_index_groups)
    gathered = comm.map_leaves(lambda leaf: _join_chunks(comm.all_gather(leaf), axis, tiled), x)
    return comm.map_leaves(comm.mark_varying, gathered) if to == "varying" else gathered


def psum_scatter(
    x: PyTree, axis_name: Hashable, *, scatter_dimension: int = 0,
    axis_index_groups: Groups = None, tiled: bool = False,
) -> PyTree:  # fmt: skip
    """Sum `x` over the named axis, and return the caller's chunk along `scatter_dimension`."""
    comm = _Communicator("psum_scatter", axis_name, axis_index_groups)

    def reduce_scatter_leaf(leaf: Array) -> Array:
        chunks = comm.split_chunks(_promote_bool(leaf), scatter_dimension, tiled)
        return (
            ReduceScatter(comm.single_axis)(chunks)
            if comm.single_axis
            else take_rows(comm.all_reduce(chunks), comm.get_group_rank())
        )

    return comm.map_leaves(reduce_scatter_leaf, x)


def all_to_all(
    x: PyTree, axis_name: Hashable, split_axis: int, concat_axis: int, *,
    axis_index_groups: Groups = None, tiled: bool = False,
) -> PyTree:  # fmt: skip
    """Scatter chunks of `x` along `split_axis`, and join the received chunks along
    `concat_axis`.
    """
    comm = _Communicator("all_to_all", axis_name, axis_index_groups)

    def exchange_leaf(leaf: Array) -> Array:
        chunks = comm.split_chunks(leaf, split_axis, tiled)
        if comm.single_axis:
            return _join_chunks(AllToAll(comm.single_axis)(chunks), concat_axis, tiled)
        by_receiver = move_axis(comm.all_gather(chunks), 1, 0)
        return _join_chunks(take_rows(by_receiver, comm.get_group_rank()), concat_axis, tiled)

    return comm.map_leaves(exchange_leaf, x)


def pswapaxes(
    x: PyTree, axis_name: Hashable, axis: int, *, axis_index_groups: Groups = None
) -> PyTree:
    """`x` with the named axis and `axis` exchanged."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def ppermute(x: PyTree, axis_name: Hashable, perm: Sequence[tuple[int, int]]) -> PyTree:
    """Send `x` along each (source, destination) pair of `perm`. An index with no source gets
    zeros.
    """
    comm = _Communicator("ppermute", axis_name)
    senders = {destination % comm.size: source % comm.size for source, destination in perm}
    if len(set(senders.values())) < len(perm):
        raise make_error(
            ValueError, f"ppermute needs distinct sources and destinations, but got {perm}."
        )
    sources = tuple(int(senders.get(i, -1)) for i in range(comm.size))
    if comm.single_axis:
        return comm.map_leaves(Permute(comm.single_axis, sources), x)
    source = comm.lookup_entry(sources)

    def permute_leaf(leaf: Array) -> Array:
        received = take_rows(comm.all_gather(leaf), source)
        return received if len(senders) == comm.size else where(source >= 0, received, 0)

    return comm.map_leaves(permute_leaf, x)


def pshuffle(x: PyTree, axis_name: Hashable, perm: Sequence[int]) -> PyTree:
    """Permute `x` over the named axis, so that index `i` receives the value of index `perm[i]`."""
    if sorted(perm) != list(range(axis_size(axis_name))):
        raise make_error(ValueError, f"pshuffle needs `perm` to be a permutation, but got {perm}.")
    return ppermute(x, axis_name, [(source, i) for i, source in enumerate(perm)])


def pbroadcast(x: PyTree, axis_name: Hashable, source: int) -> PyTree:
    """Broadcast the `x` of index `source` over the named axis."""
    comm = _Communicator("pbroadcast", axis_name)
    if not 0 <= source < comm.size:
        raise make_error(
            ValueError, f"pbroadcast has source {source} on an axis of size {comm.size}."
        )
    return comm.map_leaves(lambda leaf: take_rows(comm.all_gather(leaf), as_array(source)), x)


def pcast(x: PyTree, axis_name: Hashable, *, to: str) -> PyTree:
    """Mark `x` as varying over a `shard_map` axis, so that its gradient is not summed over that
    axis.
    """
    if to != "varying":
        raise make_error(ValueError, f"pcast can cast to 'varying', but not to {to!r}.")
    comm = _Communicator("pcast", axis_name)
    return comm.map_leaves(comm.mark_varying, x)
