"""Builds `Lapack` calls from argument lists that follow LAPACK's manual, with array arguments.

Callers pass row-major matrices, which are transposed to column-major for LAPACK.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.dtypes import DType
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import ArrayType, Shape
from pullback.primitives.elementwise import where
from pullback.primitives.linalg import lapack
from pullback.primitives.linalg.lapack import Argument, Lapack, Slot
from pullback.primitives.linalg.matrices import get_nan, matrix_transpose
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import reshape

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
MAX_INTEGER = 2**31 - 1
"""LAPACK computes sizes in 32 bits. A workspace query that exceeds this wraps around silently."""
BLOCK_SIZE = 32
"""The number of columns that LAPACK's blocked routines process at a time."""
_MAX_SCRATCH_BYTES = 1 << 18
"""The limit on per-thread scratch memory. A larger workspace becomes an ordinary result array."""


@dataclass(eq=False)
class Input:
    """A read-only array argument."""

    array: Array
    shared: bool = False
    """Whether `array` is one matrix that is broadcast over the batch."""


@dataclass(eq=False)
class InOut:
    """An array argument that the routine overwrites. The call returns the updated copy."""

    array: Array


@dataclass(eq=False)
class Output:
    """An output argument, which has `shape` for each matrix."""

    shape: Shape
    dtype: DType


@dataclass(eq=False)
class Workspace:
    """A workspace argument. If `count` is None, it is queried and passed as the next argument."""

    dtype: DType
    count: int | None = None


IGNORED = Workspace(dtypes.int32, 1)
"""An unused integer output, such as the status of a routine that cannot fail."""
STATUS = Output((), dtypes.int32)
"""LAPACK's `info`. A nonzero value makes the results NaN."""
type ArgumentSpec = str | int | np.generic | Input | InOut | Output | Workspace


def call_lapack(name: str, a: Array, *specs: ArgumentSpec, iterative: bool = False) -> list[Array]:
    """Call the LAPACK routine `name` for the dtype and the batch axes of the matrices `a`.

    Return the `InOut` and `Output` arguments, in order. An `iterative` routine may hang or print
    unless `a`, which it updates, is finite, so a non-finite matrix is replaced with zeros and gets
    NaN results.
    """
    batch, routine = a.shape[:-2], _PREFIXES[a.dtype.char] + name
    check_workspace(routine, a, max((x for x in specs if type(x) is int), default=0))
    sized_specs = list(_resolve_workspace(routine, specs))
    operands = {
        x: x.array for spec_type in (InOut, Input) for x in sized_specs if isinstance(x, spec_type)
    }
    if iterative:
        is_finite = reduce("and", abs(a) < np.inf, [len(batch), len(batch) + 1])
        operands[next(iter(operands))] = _fill_invalid(is_finite, a, 0)

    def swap_layout(x: Array, shared: bool = False) -> Array:
        return matrix_transpose(x) if shared or x.ndim == len(batch) + 2 else x

    operands = {x: swap_layout(array, _is_shared(x)) for x, array in operands.items()}
    updated = {x: y.aval.strip_weak_type() for x, y in operands.items() if isinstance(x, InOut)}
    outputs = {
        x: ArrayType(batch + x.shape[::-1], x.dtype) for x in sized_specs if isinstance(x, Output)
    }
    results: dict[Any, ArrayType] = {**updated, **outputs}
    types = results | {x: array.aval for x, array in operands.items() if isinstance(x, Input)}
    count = math.prod(batch)
    slots = {
        x: Slot(index, 0 if _is_shared(x) else aval.nbytes // count)
        for index, (x, aval) in enumerate(types.items())
    }
    arguments = tuple(slots.get(x) or _encode_argument(x) for x in sized_specs)
    size = max(x.size // (1 if _is_shared(key) else count) for key, x in operands.items())
    is_factorization = sum(_is_shared(x) or y.ndim == a.ndim for x, y in operands.items()) == 1
    is_threaded = lapack.should_use_threads(size, a.shape[-2:] if is_factorization else ())
    op = Lapack(routine, arguments, tuple(results.values()), len(updated), count, size, is_threaded)
    result_by_spec = dict(zip(results, map(swap_layout, op.bind(*operands.values()))))
    returned = [result_by_spec[x] for x in specs if x in result_by_spec and x is not STATUS]
    if STATUS not in result_by_spec:
        return returned
    is_valid = (
        is_finite & (result_by_spec[STATUS] == 0) if iterative else result_by_spec[STATUS] == 0
    )
    return [
        y if y.dtype.kind == "i" else _fill_invalid(is_valid, y, get_nan(y.dtype)) for y in returned
    ]


def check_workspace(routine: str, a: Array, count: int, fix: str = "") -> None:
    """Raise if `routine` needs to index `count` elements for `a`, and that overflows."""
    if count > MAX_INTEGER:
        message = (
            f"The matrix is too large for LAPACK's {routine}: it needs a size of {count:,}, "
            f"and LAPACK's 32-bit integers hold at most {MAX_INTEGER:,}."
        )
        raise make_error(ValueError, message, describe_operand(a, "the matrix"), fix=fix)


def include_if_complex(a: Array, *specs: ArgumentSpec) -> Sequence[ArgumentSpec]:
    """Return `specs` if `a` is complex: only the complex routine takes these arguments."""
    return specs if a.dtype.kind == "c" else ()


def _is_shared(x: ArgumentSpec) -> bool:
    return isinstance(x, Input) and x.shared


def _fill_invalid(is_valid: Array, x: Array, fill_value: complex) -> Array:
    return where(reshape(is_valid, is_valid.shape + (1,) * (x.ndim - is_valid.ndim)), x, fill_value)


def _encode_argument(x: ArgumentSpec) -> Argument:
    if isinstance(x, Workspace):
        return x.dtype.itemsize * (x.count or 1)
    return x.encode() if isinstance(x, str) else np.asarray(x, getattr(x, "dtype", "i4")).tobytes()


def _resolve_workspace(routine: str, specs: Sequence[ArgumentSpec]) -> Iterator[ArgumentSpec]:
    """Yield `specs` with each workspace sized, using LAPACK's workspace query (a size of -1)."""
    size_buffers = {
        x: np.zeros(1, x.dtype) for x in specs if isinstance(x, Workspace) and x.count is None
    }
    if size_buffers:
        query_arguments: list[Any] = []
        for x in specs:
            if x in size_buffers:
                query_arguments += [size_buffers[x].ctypes.data, _encode_argument(-1)]  # type: ignore[index]
            else:
                is_constant = isinstance(x, str | int | np.generic)
                query_arguments.append(
                    _encode_argument(x) if is_constant else ctypes.create_string_buffer(16)
                )
        lapack.call_routine(routine, *query_arguments)
    for x in specs:
        if isinstance(x, Workspace):  # A size that is returned as float32 may be rounded down.
            count = (
                int(size_buffers[x].real.item() * (1 + 1e-6)) + 1
                if x in size_buffers
                else x.count or 0
            )
            count = min(count, MAX_INTEGER)
            is_small = count * x.dtype.itemsize <= _MAX_SCRATCH_BYTES
            yield Workspace(x.dtype, count) if is_small else Output((count,), x.dtype)
            yield from [count] * (x in size_buffers)
        else:
            yield x
