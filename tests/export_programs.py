"""The functions whose serialized forms are in `exported/`.

Those files are users' data from format version 1, so they are never regenerated.
"""

import numpy as np

import pullback
import pullback.numpy as jnp
from pullback import export, jit, lax, random
from pullback.core.staging import Constant
from pullback.export.operations import ELEMENTWISE
from pullback.lax.hints import Sink
from pullback.primitives.linalg import condensed_forms, determinants, solvers, spectral
from pullback.primitives.sparse import SparseMatvec
from pullback.scipy import linalg, special

MATRIX = np.float32([[4, 1, 0.5], [1.5, 3, 0.25], [0.75, 0.125, 2]])
WEIGHTS = np.float32([[1, -2], [0.5, 0.25], [-1, 3]])


def compute_policy(batch, *, gain):
    actions = jnp.tanh(batch["state"] @ jnp.asarray(WEIGHTS)) * gain
    return {
        "actions": actions,
        "mean": actions.mean(),
        "second": actions.reshape(-1)[batch["index"]],
    }


def export_policy():
    state = pullback.ShapeDtypeStruct(export.symbolic_shape("b, 3"), np.float32)
    return export.export(jit(compute_policy))({"state": state, "index": 0}, gain=1.0)


def apply_elementwise(x):
    """Apply each elementwise operation to operands in its domain."""
    results = {}
    for name, (op, arity) in ELEMENTWISE.items():
        operands = [jnp.floor(x[1] + 1), x[0] + 1, x[2] + 3][: arity - 1]
        operands.append(x[0] / 8 + (name == "acosh"))
        if "f" not in op.kinds and "i" in op.kinds:
            operands = [(y * 5).astype(np.int32) for y in operands]
        elif "f" not in op.kinds:
            operands = [y * (1 + 2j) for y in operands]
        results[name] = op(*operands)
    return results


def apply_linear_algebra(a):
    symmetric, band, swaps = a @ a.T, a[0], jnp.int32([[2], [2]])
    return [
        linalg.lu_factor(a), jnp.linalg.cholesky(symmetric), jnp.linalg.qr(a),
        condensed_forms.Reflectors().bind(a), lax.linalg.hessenberg(a),
        lax.linalg.tridiagonal(symmetric), linalg.schur(a), condensed_forms.Permutation(3)(swaps),
        jnp.linalg.eigh(symmetric), lax.linalg.eig(a), jnp.linalg.svd(a), spectral.Polar()(a),
        determinants.Determinant()(a), determinants.LogDeterminant().bind(a),
        determinants.Cofactors()(a), solvers.Solve(True)(symmetric, a),
        linalg.solve_triangular(a, symmetric, lower=True),
        solvers.TridiagonalSolve()(a, band, band + 5, band), solvers.Sylvester()(a, a, symmetric),
    ]  # fmt: skip


def apply_structured(x):
    index = x[0, 1].astype(np.int32)
    indices = jnp.int32([0, 1, 1])
    Sink().bind(x[index + 1])
    return [
        jnp.where(x > 1, x, np.inf), lax.bitcast_convert_type(x, np.int32),
        lax.reduce_precision(x / 3, 5, 4), random.bits(random.key(index), (3,)),
        pullback.grad(lambda x: pullback.checkpoint(jnp.sin)(x).sum())(x),
        lax.optimization_barrier(x), jnp.arange(3) * x.T, jnp.broadcast_to(x, (2, 3, 3)),
        x[::-2, 1:], lax.pad(x, 0.0, [(1, 0, 1), (0, 2, 0)]), jnp.concatenate([x, x], 1),
        x.at[indices].add(x), x.max(0), lax.cumsum(x, 1, reverse=True),
        lax.conv(x[None, None], x[None, None, :2, :2], (1, 2), "SAME"),
        SparseMatvec(2, False)(x[0], indices, indices, x[1]), jnp.fft.rfft(x), jnp.sort(x),
        random.bits(random.split(random.key(index, impl="rbg"))[1], (3,)),
        x.astype("float8_e4m3fn").astype(np.float32), (x.astype("int4") + 1).astype(np.int32),
        jnp.argsort(x), pullback.grad(special.hyp1f1)(*x[1]),
        lax.scan(lambda c, row: (c * row + 1, c), x[0], x, reverse=True),
        lax.while_loop(lambda y: y < 50, lambda y: y * x[1, 0], x[0, 0]),
        lax.switch(index, [jnp.sin, lambda x: x * Constant.from_values(MATRIX, x.dtype)()], x),
    ]  # fmt: skip


def apply_every_operation(x):
    others = apply_linear_algebra(x), apply_structured(x)
    return apply_elementwise(x), pullback.tree.leaves(others)


def export_every_operation():
    return export.export(jit(apply_every_operation))(MATRIX)
