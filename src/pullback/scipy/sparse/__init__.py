"""Only `linalg`: matrix-free iterative solvers."""

from pullback.scipy.sparse import linalg

__all__ = ["linalg"]
