"""Batched linear algebra primitives: LAPACK for large matrices, unrolled code for small ones."""
