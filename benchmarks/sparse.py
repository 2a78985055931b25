"""Sparse products against SciPy's CSR, in CPU time on one thread: `python benchmarks/sparse.py`."""

import functools
import operator
import os
import time
import timeit

os.environ["PULLBACK_NUM_THREADS"] = "1"

import numpy as np
import scipy.sparse

import pullback
from pullback.experimental.sparse import BCOO, BCSR


def make_laplacian(side):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


def make_random(size, entries_per_row):
    return scipy.sparse.random_array(
        (size, size), density=entries_per_row / size, format="csr", rng=0
    )


def measure_nanoseconds_per_entry(functions, entry_count):
    """Return each function's best time. They alternate, so that load affects them equally."""
    number = max(2_000_000 // entry_count, 1)
    rounds = [
        [timeit.timeit(f, timer=time.process_time, number=number) for f in functions]
        for _ in range(12)
    ]
    return np.min(rounds, axis=0) / number / entry_count * 1e9


def main():
    matrices = {
        "Laplacian, 300 x 300 grid": make_laplacian(300),
        "50,000 rows of about 3": make_random(50_000, 3),
        "50,000 rows of about 6": make_random(50_000, 6),
        "50,000 rows of about 10": make_random(50_000, 10),
        "20,000 rows of about 25": make_random(20_000, 25),
        "5,000 rows of about 100": make_random(5_000, 100),
        "200 rows of about 10": make_random(200, 10),
    }
    multiply = pullback.jit(operator.matmul)
    print(f"{'ns per entry of A @ x':28}{'dtype':>8}{'SciPy':>8}{'BCSR':>8}{'BCOO':>8}")
    for name, original in matrices.items():
        for dtype in ("float32", "float64"):
            matrix = original.astype(dtype)
            x = np.random.default_rng(0).random(matrix.shape[1]).astype(dtype)
            functions = [functools.partial(operator.matmul, matrix, x)]
            for cls in (BCSR, BCOO):
                operands = cls.from_scipy_sparse(matrix), pullback.numpy.asarray(x)
                functions.append(functools.partial(multiply, *operands))
                np.testing.assert_allclose(functions[-1](), matrix @ x, rtol=1e-5, atol=1e-5)
            times = measure_nanoseconds_per_entry(functions, matrix.nnz)
            print(f"{name:28}{dtype:>8}" + "".join(f"{t:8.2f}" for t in times))


if __name__ == "__main__":
    main()
