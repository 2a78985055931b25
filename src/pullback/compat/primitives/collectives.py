"""Primitives that communicate along a named axis."""

from collections.abc import Hashable
from typing import Any

from pullback import lax
from pullback.compat.primitives.base import define_from_module, define_primitive, export_rule
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.primitive import Axis
from pullback.core.types import ArrayType
from pullback.primitives.collectives import AllGather, AllReduce, AxisIndex, Collective, Permute
from pullback.transforms.arguments import Function


def _define_reduction(key: str, reduce: Function) -> Any:
    """Define a reduction over `axes`, which may include positional ones."""

    def apply(x: Array, *, axes: tuple[Hashable, ...], axis_index_groups: Any = None) -> Any:
        return reduce(x, axes, axis_index_groups=axis_index_groups)

    def infer_type(x: ArrayType, *, axes: tuple[Hashable, ...], **params: Any) -> ArrayType:
        return x.with_shape(tuple(size for i, size in enumerate(x.shape) if i not in axes))

    return define_primitive(key, apply, infer_types=infer_type)


def _apply_all_gather(x: Array, *, all_gather_dimension: int, axis_size: int, **params: Any) -> Any:
    return lax.all_gather(x, axis=all_gather_dimension, **params)


def _infer_all_gather_type(
    x: ArrayType, *, all_gather_dimension: int, axis_size: int, tiled: bool, **params: Any
) -> ArrayType:
    before, after = x.shape[:all_gather_dimension], x.shape[all_gather_dimension:]
    after = (axis_size * after[0], *after[1:]) if tiled else (axis_size, *after)
    return x.with_shape(before + after)


# These infer their types without tracing, because a jaxpr is read outside the scope of its axes.
psum_p = _define_reduction("psum", lax.psum)
_define_reduction("psum_invariant", lax.psum)
_define_reduction("pmax", lax.pmax)
_define_reduction("pmin", lax.pmin)
all_gather_p = define_primitive("all_gather", _apply_all_gather, infer_types=_infer_all_gather_type)
ppermute_p = define_primitive("ppermute", lax.ppermute, infer_types=lambda x, **params: x)
axis_index_p = define_primitive(
    "axis_index", lax.axis_index, infer_types=lambda **params: ArrayType((), dtypes.int32)
)
define_from_module(lax, "all_to_all ragged_all_to_all")


@export_rule(AllGather, AllReduce, AxisIndex, Permute)
def _export_collective(op: Collective, *args: Array) -> Any:
    if type(op.axis) is not Axis:  # The name alone does not identify a group of processes.
        return None
    names = (op.axis.name,)
    match op:
        case AllReduce():
            return psum_p.bind(*args, axes=names, axis_index_groups=None)
        case AxisIndex():
            return axis_index_p.bind(axis_name=op.axis.name)
        case Permute():
            pairs = tuple((source, i) for i, source in enumerate(op.sources) if source >= 0)
            return ppermute_p.bind(*args, axis_name=names, perm=tuple(sorted(pairs)))
    return all_gather_p.bind(
        *args, all_gather_dimension=0, axis_name=names, axis_index_groups=None,
        axis_size=op.axis.size, tiled=False,
    )  # fmt: skip
