"""Sparse arrays: the counterpart of `jax.experimental.sparse`."""

from pullback.experimental.sparse import linalg
from pullback.experimental.sparse import methods as _methods  # noqa: F401
from pullback.experimental.sparse.ad import grad, jacfwd, jacobian, jacrev, value_and_grad
from pullback.experimental.sparse.base import (
    JAXSparse,
    SparseEfficiencyError,
    SparseEfficiencyWarning,
)
from pullback.experimental.sparse.bcoo import BCOO
from pullback.experimental.sparse.bcsr import (
    BCSR,
    bcsr_broadcast_in_dim,
    bcsr_concatenate,
    bcsr_dot_general,
    bcsr_extract,
    bcsr_fromdense,
    bcsr_sum_duplicates,
    bcsr_todense,
)
from pullback.experimental.sparse.conversion import (
    bcoo_extract,
    bcoo_fromdense,
    bcoo_todense,
    todense,
)
from pullback.experimental.sparse.creation import empty, eye, random_bcoo
from pullback.experimental.sparse.duplicates import bcoo_sort_indices, bcoo_sum_duplicates
from pullback.experimental.sparse.layout import bcoo_update_layout
from pullback.experimental.sparse.matrices import (
    COO,
    CSC,
    CSR,
    coo_fromdense,
    coo_matmat,
    coo_matvec,
    coo_todense,
    csr_fromdense,
    csr_matmat,
    csr_matvec,
    csr_todense,
)
from pullback.experimental.sparse.products import (
    bcoo_dot_general,
    bcoo_dot_general_sampled,
    bcoo_multiply_dense,
    bcoo_multiply_sparse,
)
from pullback.experimental.sparse.shapes import (
    bcoo_broadcast_in_dim,
    bcoo_concatenate,
    bcoo_reduce_sum,
    bcoo_reshape,
    bcoo_squeeze,
    bcoo_transpose,
)
from pullback.experimental.sparse.slicing import bcoo_dynamic_slice, bcoo_rev, bcoo_slice
from pullback.experimental.sparse.transform import bcoo_gather, sparsify

__all__ = [
    "BCOO", "BCSR", "COO", "CSC", "CSR", "JAXSparse", "SparseEfficiencyError",
    "SparseEfficiencyWarning", "bcoo_broadcast_in_dim", "bcoo_concatenate", "bcoo_dot_general",
    "bcoo_dot_general_sampled", "bcoo_dynamic_slice", "bcoo_extract", "bcoo_fromdense",
    "bcoo_gather", "bcoo_multiply_dense", "bcoo_multiply_sparse", "bcoo_reduce_sum", "bcoo_reshape",
    "bcoo_rev", "bcoo_slice", "bcoo_sort_indices", "bcoo_squeeze", "bcoo_sum_duplicates",
    "bcoo_todense", "bcoo_transpose", "bcoo_update_layout", "bcsr_broadcast_in_dim",
    "bcsr_concatenate", "bcsr_dot_general", "bcsr_extract", "bcsr_fromdense", "bcsr_sum_duplicates",
    "bcsr_todense", "coo_fromdense", "coo_matmat", "coo_matvec", "coo_todense", "csr_fromdense",
    "csr_matmat", "csr_matvec", "csr_todense", "empty", "eye", "grad", "jacfwd", "jacobian",
    "jacrev", "linalg", "random_bcoo", "sparsify", "todense", "value_and_grad",
]  # fmt: skip
