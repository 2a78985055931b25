"""QR, symmetric eigenvalue and singular value decompositions, with one matrix in each vector lane.

The algorithms are those that LAPACK uses for small matrices, with the same shifts, convergence
tests and rotations, so the vectors have LAPACK's signs unless rounding changes an iteration count.
Branches become masks, and no lane's result depends on another lane.
"""
