"""What each operation requires of its operands and attributes. A loaded graph is checked by these.

The primitives assume that the library has validated their arguments, and generated code assumes the
same. Each rule takes the primitive and the operand types, and returns whether they are valid.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from pullback.core import dtypes
from pullback.core.graph import Graph
from pullback.core.types import ArrayType, broadcast_shapes

type Rule = Callable[..., bool]

_MAX_INDEX = 2**31 - 1


def have_types(actual: Sequence[ArrayType], expected: Sequence[ArrayType]) -> bool:
    return len(actual) == len(expected) and all(map(ArrayType.matches, actual, expected))


def has_kind(x: ArrayType, kinds: str) -> bool:
    return dtypes.get_kind(x.dtype) in kinds


def accept_any(op: Any, *operands: ArrayType) -> bool:
    """The rule of an operation whose `abstract_eval` raises for every invalid operand."""
    return True


def _are_axes(axes: Sequence[int], x: ArrayType) -> bool:
    return len(set(axes)) == len(axes) and all(axis < x.ndim for axis in axes)


def _are_broadcastable(*types: ArrayType) -> bool:
    return broadcast_shapes(*[x.shape for x in types]) is not None


def _are_within(ranges: Sequence[range], shape: Sequence[int]) -> bool:
    return len(ranges) == len(shape) and all(
        not r or (r[0] < size and 0 <= r[-1] < size) for r, size in zip(ranges, shape)
    )


# Elementwise operations


def is_valid_select(op: Any, condition: ArrayType, true: ArrayType, false: ArrayType) -> bool:
    return condition.dtype == dtypes.bool_ and true.dtype == false.dtype


def is_valid_bitcast(op: Any, x: ArrayType) -> bool:
    kinds = {dtypes.get_kind(x.dtype), dtypes.get_kind(op.dtype)}
    return x.dtype.itemsize == op.dtype.itemsize <= 8 and kinds <= set("iufk")


def is_valid_threefry(op: Any, key: ArrayType, high: ArrayType, low: ArrayType) -> bool:
    is_word = op.dtype is dtypes.key or op.dtype in (dtypes.uint32, dtypes.uint64)
    return is_word and key.dtype is dtypes.key and high.dtype == low.dtype == dtypes.uint32


def is_valid_join_key(op: Any, low: ArrayType, high: ArrayType) -> bool:
    is_wide_key = dtypes.get_kind(op.dtype) == "k" and op.dtype.itemsize == 16
    return is_wide_key and low.dtype == high.dtype == dtypes.uint64


def is_valid_key_half(op: Any, key: ArrayType) -> bool:
    return has_kind(key, "k") and key.dtype.itemsize == 16 and op.index < 2


def is_valid_reduce_precision(op: Any, x: ArrayType) -> bool:
    return has_kind(x, "f") and 1 <= op.exponent_bits <= 1024 and op.mantissa_bits <= 1024


def is_valid_check(op: Any, value: ArrayType, failed: ArrayType, reported: ArrayType) -> bool:
    is_number = has_kind(reported, "biufc")
    return failed.dtype == dtypes.bool_ and is_number and _are_broadcastable(failed, reported)


# Data movement


def is_valid_iota(op: Any) -> bool:
    return dtypes.get_kind(op.dtype) in "biufc"


def is_valid_reshape(op: Any, x: ArrayType) -> bool:
    return math.prod(op.shape) == x.size


def is_valid_transpose(op: Any, x: ArrayType) -> bool:
    return sorted(op.order) == list(range(x.ndim))


def is_valid_slice(op: Any, x: ArrayType) -> bool:
    return _are_within(op.ranges, x.shape)


def is_valid_pad(op: Any, x: ArrayType) -> bool:
    return _are_within(op.ranges, op.shape) and tuple(map(len, op.ranges)) == x.shape


def is_valid_concatenate(op: Any, *parts: ArrayType) -> bool:
    signatures = {(x.dtype, x.ndim, x.shape[: op.axis], x.shape[op.axis + 1 :]) for x in parts}
    return len(signatures) == 1 and op.axis < parts[0].ndim


def _is_valid_window(
    axes: Sequence[int], window: Sequence[int], x: ArrayType, starts: Sequence[ArrayType]
) -> bool:
    return (
        _are_axes(axes, x)
        and len(axes) == len(starts)
        and all(has_kind(start, "iu") for start in starts)
        and _are_broadcastable(*starts)
        and len(window) == x.ndim
        and all(map(int.__le__, window, x.shape))
    )


def is_valid_gather(op: Any, x: ArrayType, *starts: ArrayType) -> bool:
    return _is_valid_window(op.axes, op.window, x, starts)


def is_valid_scatter(op: Any, x: ArrayType, updates: ArrayType, *starts: ArrayType) -> bool:
    index_rank = updates.ndim - x.ndim
    return (
        index_rank >= 0
        and x.dtype == updates.dtype
        and _is_valid_window(op.axes, updates.shape[index_rank:], x, starts)
        and updates.shape[:index_rank] == broadcast_shapes(*[start.shape for start in starts])
        and (op.op == "set" or has_kind(x, "biu" if op.op in ("and", "or", "xor") else "biufc"))
    )


# Reductions, contractions and transforms


def is_valid_reduce(op: Any, x: ArrayType) -> bool:
    return _are_axes(op.axes, x)


def is_valid_cumulative(op: Any, x: ArrayType) -> bool:
    return bool(op.axis < x.ndim)


def is_valid_contract(op: Any, lhs: ArrayType, rhs: ArrayType) -> bool:
    arrays = op.lhs, op.rhs, op.out
    counts = Counter(label for labels in arrays for label in labels)
    windowed = [label for window in op.window_constraints for label in window.labels]
    return (
        lhs.dtype == rhs.dtype
        and has_kind(lhs, "biufc")
        and all(len(set(labels)) == len(labels) for labels in arrays)
        and all(label < len(op.extents) for label in counts)
        and sorted(windowed) == sorted(label for label, count in counts.items() if count == 1)
        and all(
            all(window.factors) and all(len({*window.labels} & {*x}) == 1 for x in arrays)
            for window in op.window_constraints
        )
        and (lhs.shape, rhs.shape) == (op.get_shape(op.lhs), op.get_shape(op.rhs))
    )


def is_valid_sparse_matvec(
    op: Any, data: ArrayType, rows: ArrayType, columns: ArrayType, x: ArrayType
) -> bool:
    return (
        all(vector.ndim == 1 and vector.size for vector in (data, rows, columns, x))
        and data.dtype == x.dtype
        and x.dtype in (dtypes.float32, dtypes.float64)
        and all(index.dtype in (dtypes.int32, dtypes.int64) for index in (rows, columns))
        and columns.size == data.size
        and rows.size == (op.row_count + 1 if op.is_compressed else data.size)
    )


def is_valid_fft(op: Any, x: ArrayType) -> bool:
    if not (op.axes and _are_axes(op.axes, x) and len(op.lengths) == len(op.axes)):
        return False
    *lengths, last = op.lengths
    lengths.append(last // 2 + 1 if op.kind == "irfft" and last else last)
    is_real = x.dtype in (dtypes.float32, dtypes.float64)
    has_dtype = is_real if op.kind == "rfft" else has_kind(x, "c")
    return has_dtype and [x.shape[axis] for axis in op.axes] == lengths


def is_valid_sort(op: Any, x: ArrayType) -> bool:
    return has_kind(x, "biuf") and op.axis < x.ndim and x.shape[op.axis] <= _MAX_INDEX


def is_valid_argsort(op: Any, *keys: ArrayType) -> bool:
    return (
        len({x.shape for x in keys}) == 1
        and all(is_valid_sort(op, x) for x in keys)
        and op.count <= keys[0].shape[op.axis]
    )


# Linear algebra


def are_matrices(op: Any, *matrices: ArrayType) -> bool:
    first = matrices[0]
    is_supported = has_kind(first, "fc") and first.dtype.itemsize >= 4
    return is_supported and all(
        x.ndim >= 2
        and (x.dtype, x.shape[:-2]) == (first.dtype, first.shape[:-2])
        and math.prod(x.shape[-2:]) <= _MAX_INDEX
        for x in matrices
    )


def is_square(op: Any, a: ArrayType) -> bool:
    return are_matrices(op, a) and a.shape[-1] == a.shape[-2]


def is_valid_polar(op: Any, a: ArrayType) -> bool:
    return are_matrices(op, a) and a.shape[-2] >= a.shape[-1]


def is_valid_cofactors(op: Any, *matrices: ArrayType) -> bool:
    return bool(matrices) and is_square(op, matrices[0]) and all(map(matrices[0].matches, matrices))


def is_valid_triangular_solve(op: Any, b: ArrayType, a: ArrayType) -> bool:
    return are_matrices(op, b, a) and is_square(op, a) and a.shape[-1] == b.shape[-2]


def is_valid_solve(op: Any, b: ArrayType, a: ArrayType, *factors: ArrayType) -> bool:
    return is_valid_triangular_solve(op, b, a) and (
        not factors or have_types(factors, [a, ArrayType(a.shape[:-1], dtypes.int32)])
    )


def is_valid_tridiagonal_solve(op: Any, b: ArrayType, *diagonals: ArrayType) -> bool:
    return are_matrices(op, b) and have_types(diagonals, [b.with_shape(b.shape[:-1])] * 3)


def is_valid_sylvester(op: Any, c: ArrayType, a: ArrayType, b: ArrayType) -> bool:
    rows, columns = c.shape[-2:-1], c.shape[-1:]
    return are_matrices(op, c, a, b) and (a.shape[-2:], b.shape[-2:]) == (rows * 2, columns * 2)


def is_valid_permutation(op: Any, swaps: ArrayType) -> bool:
    is_column = swaps.ndim >= 2 and swaps.shape[-1] == 1
    return has_kind(swaps, "iu") and is_column and swaps.shape[-2] <= op.size <= _MAX_INDEX


# Control flow


def is_valid_scan(op: Any, *operands: ArrayType) -> bool:
    start, end = op.constant_count, op.constant_count + op.carry_count
    body: Graph = op.body
    return (
        1 <= op.length <= _MAX_INDEX
        and end <= len(operands)
        and all(x.shape[:1] == (op.length,) for x in operands[end:])
        and have_types(
            [*operands[:end], *[x.with_shape(x.shape[1:]) for x in operands[end:]]], body.in_types
        )
        and have_types(body.out_types[: op.carry_count], operands[start:end])
    )


def is_valid_while(op: Any, *operands: ArrayType) -> bool:
    constant_count = len(operands) - len(op.body.outputs)
    return (
        constant_count >= 0
        and have_types(operands, op.body.in_types)
        and have_types(operands, op.condition.in_types)
        and have_types(op.body.out_types, operands[constant_count:])
        and have_types(op.condition.out_types, [ArrayType((), dtypes.bool_)])
    )


def is_valid_switch(op: Any, index: ArrayType, *operands: ArrayType) -> bool:
    return (
        bool(op.branches)
        and index.matches(ArrayType((), dtypes.int32))
        and all(
            have_types(operands, x.in_types) and have_types(x.out_types, op.branches[0].out_types)
            for x in op.branches
        )
    )
