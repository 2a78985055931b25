"""Validation of matrix arguments, shared by the public linear algebra modules."""

from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, as_array
from pullback.core.errors import describe_operand, get_display_name, make_error
from pullback.core.types import Shape, broadcast_shapes
from pullback.primitives.elementwise import convert
from pullback.primitives.linalg.matrices import as_column
from pullback.primitives.linalg.solvers import ColumnSolver
from pullback.primitives.promotion import describe_hidden_axis, promote
from pullback.primitives.shapes import reshape


def make_shape_error(
    function_name: str,
    requirement: str,
    *args: Any,
    error_type: type[Exception] = ValueError,
    fix: str = "",
) -> Exception:
    """Return the error that the shapes of `args` do not meet `requirement`."""
    details = [
        (get_display_name(x, f"operand {i}"), as_array(x).aval, describe_hidden_axis(x))
        for i, x in enumerate(args, 1)
    ]
    return make_error(error_type, f"{function_name} needs {requirement}.", *details, fix=fix)


def as_matrices(function_name: str, x: Any) -> Array:
    """Return `x` as a batch of matrices, in a dtype that LAPACK supports."""
    a = as_array(x, function_name)
    if a.ndim < 2:
        raise make_shape_error(function_name, "a matrix, or a stack of them, of shape [...,m,n]", x)
    if dtypes.is_half(a.dtype):
        message, fix = (
            f"{function_name} cannot work in 16 bits.",
            "Convert it with .astype('float32').",
        )
        raise make_error(TypeError, message, describe_operand(a, "the matrix"), fix=fix)
    return convert(a, dtypes.to_inexact(a.dtype))


def as_square_matrices(function_name: str, x: Any) -> Array:
    """Return `x` as a batch of square matrices, in a dtype that LAPACK supports."""
    a = as_array(x, function_name)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise make_shape_error(
            function_name, "a square matrix, or a stack of them, of shape [...,n,n]", x
        )
    return as_matrices(function_name, a)


def broadcast_batch_shapes(function_name: str, *arrays: Array) -> Shape:
    """Return the shape that the batch axes of `arrays` broadcast to."""
    batch = broadcast_shapes(*[x.shape[:-2] for x in arrays])
    if batch is None:
        raise make_shape_error(function_name, "batch axes that broadcast together", *arrays)
    return batch


def solve_system(
    function_name: str, solver: ColumnSolver, a: Any, b: Any, is_vector: bool
) -> Array:
    """Validate and broadcast `a` and `b`, and apply `solver`. A vector `b` has no column axis."""
    matrix, rhs = promote(function_name, a, b, inexact=True)
    matrix = as_square_matrices(function_name, matrix)
    rhs = as_column(rhs) if is_vector else rhs
    if rhs.ndim < 2 or rhs.shape[-2] != matrix.shape[-1]:
        is_vector_batch = not is_vector and rhs.shape[-1:] == matrix.shape[-1:]
        fix = (
            f"For a stack of vectors, write {function_name}(a, b[..., None])[..., 0]."
            if is_vector_batch
            else ""
        )
        raise make_shape_error(
            function_name, "shapes [...,n,n] and either [n] or [...,n,k]", a, b, fix=fix
        )
    x = solver.solve_broadcast(broadcast_batch_shapes(function_name, matrix, rhs), rhs, matrix)
    return reshape(x, x.shape[:-1]) if is_vector else x
