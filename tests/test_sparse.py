"""`experimental.sparse`, compared with dense NumPy and with SciPy."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import lax
from pullback.experimental import sparse
from pullback.experimental.sparse import BCOO, BCSR, COO, CSC, CSR
from pullback.experimental.sparse.linalg import lobpcg_standard, spsolve

SHAPE = 3, 4, 5
LAYOUTS = [(0, 0), (1, 0), (0, 1), (1, 1), (2, 1)]


def make_dense(shape, seed=0, density=0.5):
    """Return small integers as float32, so that sums and products are exact."""
    rng = np.random.default_rng(seed)
    return (rng.integers(-4, 5, shape) * (rng.random(shape) < density)).astype(np.float32)


def make_bcoo(shape, n_batch=0, n_dense=0, seed=0, nse=14):
    """Return an unsorted BCOO array with duplicates and NaN padding, and its dense value."""
    rng, sizes = np.random.default_rng(seed), shape[n_batch : len(shape) - n_dense]
    indices = rng.integers(0, np.array(sizes, int) + 1, (*shape[:n_batch], nse, len(sizes)))
    data = make_dense((*shape[:n_batch], nse, *shape[len(shape) - n_dense :]), seed, 1)
    dense = np.zeros(shape, np.float32)
    for entry in np.ndindex(indices.shape[:-1]):
        if all(indices[entry] < sizes):
            dense[(*entry[:-1], *indices[entry])] += data[entry]
        else:
            data[entry] = np.nan
    return BCOO((data, indices.astype(np.int32)), shape=shape), dense


def assert_dense_equal(actual, expected):
    assert_array_equal(sparse.todense(actual), expected, strict=True)


SPARSE_FUNCTIONS = {
    "transpose": lambda x: x.transpose((2, 0, 1)) + x.transpose((1, 0, 2)).transpose((2, 1, 0)),
    "reshape": lambda x: x.reshape(3, 20).reshape(6, 1, 10),
    "sum": lambda x: x.sum((0, 2)) - x.sum(0).sum(1) * 3,
    "slice": lambda x: x[1:, ::-2, 1:4],
    "index": lambda x: x[np.array([2, 0, 2]), 1],
    "broadcast": lambda x: jnp.broadcast_to(x[:, None, :1], (2, 3, 2, 4, 5)),
    "concatenate": lambda x: jnp.concatenate([jnp.stack([x, -x], 1)] * 2, 3),
    "pad": lambda x: jnp.pad(x, 1),
    "nonlinear": lambda x: abs(x) ** 2 + jnp.maximum(x, -2 * x[::-1]),
    "where": lambda x: jnp.where(x > 1, x, 0) * x[::-1],
    "scale": lambda x: x * make_dense((4, 1), 3, 1) / 2,
    "astype": lambda x: (x / 2).astype(np.int32),
    "sparse_product": lambda x: jnp.einsum("abc,adc->abd", x, 2 * x),
}


@pytest.mark.parametrize("layout", [(0, 0), (1, 1), (2, 1)], ids=str)
@pytest.mark.parametrize("name", SPARSE_FUNCTIONS)
def test_sparsify_matches_dense(name, layout):
    mat, dense = make_bcoo(SHAPE, *layout)
    actual = sparse.sparsify(SPARSE_FUNCTIONS[name])(mat)
    assert isinstance(actual, BCOO)
    assert_dense_equal(actual, np.asarray(SPARSE_FUNCTIONS[name](jnp.asarray(dense))))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_conversions_preserve_values(layout):
    mat, dense = make_bcoo(SHAPE, *layout)
    n_batch, n_dense = layout
    for actual in (
        mat,
        BCOO.fromdense(dense, n_batch=n_batch, n_dense=n_dense, index_dtype=np.uint8),
        mat.sum_duplicates(),
        mat.sort_indices(),
        sparse.bcoo_extract(mat, dense),
        *(mat.update_layout(n_batch=b, n_dense=d, on_inefficient=None) for b, d in LAYOUTS),
    ):
        assert_dense_equal(actual, dense)


def test_padding_and_duplicates_have_the_documented_layout():
    mat = BCOO.fromdense(np.float32([[0, 1, 0], [2, 0, 3]]), nse=4)
    assert mat.indices.tolist() == [[0, 1], [1, 0], [1, 2], [2, 3]]
    assert repr(mat) == "BCOO(float32[2, 3], nse=4)"
    assert BCSR.from_bcoo(mat).indptr.tolist() == [0, 1, 3]
    mat = BCOO((np.float32([1, 2, 3, -1]), np.int32([[2], [0], [-3], [2]])), shape=(3,))
    assert mat.sum_duplicates().data.tolist() == [5]
    assert mat.sum_duplicates(3, remove_zeros=False).indices.tolist() == [[0], [2], [3]]


@pytest.mark.parametrize("layout", [(0, 0), (1, 1)], ids=str)
def test_products_and_gradients_match_dense(layout):
    (mat, dense), other = make_bcoo(SHAPE, *layout), make_dense((5, 2, 3), 1, 1)
    numbers = ((2,), (0,)), ((0,), (2,))

    def compute_loss(dot, x, y):
        return jnp.sum(dot(x, y, dimension_numbers=numbers) ** 2)

    loss, (mat_gradient, other_gradient) = pb.jit(
        sparse.value_and_grad(lambda x, y: compute_loss(sparse.bcoo_dot_general, x, y), (0, 1))
    )(mat.sum_duplicates(mat.nse), other)
    expected_loss, expected = pb.value_and_grad(compute_loss, (1, 2))(lax.dot_general, dense, other)
    assert loss == expected_loss
    assert_array_equal(other_gradient, expected[1])
    assert_array_equal(mat_gradient.data, sparse.bcoo_extract(mat_gradient, expected[0]).data)
    sampled = sparse.bcoo_dot_general_sampled(
        dense,
        other[..., 0] @ other[..., 0].T,
        mat.indices,
        dimension_numbers=(([2], [0]), ([], [])),
    )
    product = dense @ other[..., 0] @ other[..., 0].T
    assert_array_equal(sampled, sparse.bcoo_extract(mat, product, assume_unique=True).data)


@pytest.mark.parametrize("cls", [BCOO, BCSR, COO, CSR, CSC])
def test_matrix_formats_match_dense(cls):
    dense, vector = make_dense((6, 7)), make_dense(7, 1, 1)
    mat = cls.fromdense(dense, nse=30)
    assert_dense_equal(mat.T, dense.T)
    assert_dense_equal(2 * mat + mat, 3 * dense)
    assert_dense_equal(mat @ vector, dense @ vector)
    assert_dense_equal(vector[:6] @ mat, vector[:6] @ dense)
    assert_dense_equal(
        sparse.eye(3, 4, 2, np.float32, sparse_format=cls.__name__.lower()), np.eye(3, 4, 2, "f")
    )


@pytest.mark.parametrize(
    ("row_count", "nse", "dtype"), [(1, 1, "f"), (4, 3, "f"), (300, 5000, "f"), (9, 70, "F")]
)
def test_csr_vector_product_matches_scipy(row_count, nse, dtype):
    rng = np.random.default_rng(0)
    indptr = np.sort([0, *rng.integers(0, nse, row_count - 1), nse]).astype(np.int32)
    data = (make_dense(nse, 1, 1) + (1j if dtype == "F" else 1)).astype(dtype)
    matrix = scipy.sparse.csr_array((data, rng.integers(0, 50, nse), indptr), (row_count, 50))
    mat, vectors = BCSR.from_scipy_sparse(matrix), make_dense((2, 50), 2, 1).astype(dtype)
    assert_array_equal(mat @ vectors[0], matrix @ vectors[0], strict=True)
    if row_count == 4:
        assert_array_equal(pb.vmap(lambda x: mat @ x)(vectors), vectors @ matrix.T)
        assert_array_equal(pb.jacrev(lambda x: mat @ x)(vectors[0]), matrix.toarray())


@pytest.mark.parametrize(
    ("usual_length", "is_regular", "index_dtype"),
    [(1, True, "i4"), (5, True, "i4"), (27, True, "i8"), (40, True, "i4"), (25, False, "i4")],
)
def test_csr_vector_product_handles_unusual_rows(usual_length, is_regular, index_dtype):
    rng, size = np.random.default_rng(0), 400
    row_lengths = np.full(size, usual_length) if is_regular else rng.poisson(usual_length, size)
    row_lengths[[0, 1, 50, 51, 52]] = 0, 0, 0, usual_length - 1, 3 * usual_length + 1
    indptr, nse = np.cumsum([0, *row_lengths], dtype=index_dtype), row_lengths.sum()
    data, columns = make_dense(nse, 1, 1).astype("f"), rng.integers(0, size, nse, index_dtype)
    columns[::301], columns[1::407] = size, -3
    matrix = scipy.sparse.csr_array((data * (columns < size), columns % size, indptr), (size, size))
    data[columns == size], vector = np.nan, make_dense(size, 2, 1).astype("f")
    product = BCSR((data, columns, indptr), shape=(size, size)) @ vector
    assert_array_equal(product, matrix @ vector, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_repeated_vector_products_match_scipy(dtype):
    rng, size = np.random.default_rng(0), 9000
    row_lengths = rng.poisson(4, size)
    row_lengths[[7, 4000, -1]] = 3000, 1100, 30  # These exceed the kernel's window and buffer.
    indptr, nse = np.cumsum([0, *row_lengths]), row_lengths.sum()
    data, columns = make_dense(nse, 1, 1).astype(dtype), rng.integers(0, size, nse)
    columns[::5000], columns[1::7000] = size, -3
    matrix = scipy.sparse.csr_array((data * (columns < size), columns % size, indptr), (size, size))
    mat, vector = BCSR((data, columns, indptr), shape=(size, size)), np.ones(size, dtype)
    multiply_twice = pb.jit(lambda mat, x: lax.fori_loop(0, 2, lambda _, x: mat @ x, x))
    for operand in (mat, mat.to_bcoo()):
        assert_array_equal(multiply_twice(operand, vector), matrix @ (matrix @ vector), strict=True)


def test_padding_does_not_propagate_infinities():
    buffers = np.float32([7, 1, 2, 3, np.nan]), np.int32([0, -2, 2, 0, 0]), np.int32([1, 3, 4])
    mat, vector = BCSR(buffers, shape=(2, 2)), np.float32([2, np.inf])
    assert (mat @ vector).tolist() == (mat.to_bcoo() @ vector).tolist() == [2, 6]


def test_vmap_maps_batch_axes():
    (mat, dense), vectors = make_bcoo(SHAPE, 1), make_dense((3, 5), 1, 1)
    for batched in (mat, BCSR.from_bcoo(mat)):
        actual = pb.vmap(lambda x, y: x @ y)(batched, vectors)
        assert_array_equal(actual, np.einsum("abc,ac->ab", dense, vectors))
    stacked = pb.vmap(lambda x: BCOO.fromdense(x, nse=20))(dense)
    assert stacked.n_batch == 1
    assert_dense_equal(stacked, dense)


def test_sparsify_handles_control_flow_under_jit():
    (mat, dense), vector = make_bcoo((4, 4)), make_dense(4, 1, 1)

    def function(x, y):
        x = lax.cond(y[0] > 0, lambda: 2 * x, lambda: -x)
        x, y = lax.while_loop(lambda c: c[1][0] < 9, lambda c: (c[0].T, c[1] + 4), (x, y))
        return lax.scan(lambda y, _: (pb.jit(jnp.dot)(x, y), None), y, length=2)[0], x @ x

    for actual, expected in zip(
        pb.jit(sparse.sparsify(function))(mat, vector), function(dense, vector)
    ):
        assert_dense_equal(actual, np.asarray(expected))


def test_huge_shapes_need_no_dense_storage():
    size = 2**22
    mat = BCOO((np.float32([2, 3]), np.int32([[5, size - 1], [size - 1, 7]])), shape=(size, size))
    product = (mat @ mat + mat * mat).sum_duplicates()
    assert product.data.tolist() == [6, 4, 9]
    assert product.indices.tolist() == [[5, 7], [5, size - 1], [size - 1, 7]]


def test_empty_arrays():
    mat = sparse.empty((3, 4), np.float32)
    for actual in (mat, mat.sum_duplicates(), BCSR.from_bcoo(mat), mat * mat, abs(mat)):
        assert_dense_equal(actual, np.zeros((3, 4), np.float32))
    assert (BCSR.from_bcoo(mat) @ np.ones(4, np.float32)).tolist() == [0, 0, 0]


def test_slicing_functions_match_lax():
    mat, dense = make_bcoo(SHAPE, 1, 1)
    starts, sizes = (5, -3, 1), (2, 2, 3)
    assert_dense_equal(sparse.bcoo_dynamic_slice(mat, starts, sizes), dense[1:, 1:3, 1:4])
    args = np.int32([[3], [1]]), lax.GatherDimensionNumbers((0, 2), (1,), (1,)), (3, 1, 5)
    assert_dense_equal(sparse.bcoo_gather(mat, *args), dense[:, [3, 1]])


def test_random_bcoo_has_unique_indices():
    mat = sparse.random_bcoo(pb.random.key(0), SHAPE, nse=0.5, n_batch=1)
    assert np.count_nonzero(mat.todense(), axis=(1, 2)).tolist() == [10, 10, 10]


def test_spsolve_and_its_gradient_match_dense():
    dense, b = make_dense((6, 6)) + 9 * np.eye(6, dtype=np.float32), make_dense(6, 1, 1)
    mat = BCSR.fromdense(dense, nse=30)
    loss, gradients = pb.value_and_grad(
        lambda data, b: jnp.sum(spsolve(data, mat.indices, mat.indptr, b) ** 2), (0, 1)
    )(mat.data, b)
    x = np.linalg.solve(dense.astype(float), b)
    b_gradient = np.linalg.solve(dense.T, 2 * x)
    data_gradient = sparse.bcsr_extract(mat.indices, mat.indptr, -np.outer(b_gradient, x))
    assert_allclose(loss, x @ x, rtol=1e-5)
    assert_allclose(gradients[0], data_gradient, atol=1e-6)
    assert_allclose(gradients[1], b_gradient, atol=1e-6)


def test_lobpcg_finds_the_largest_eigenvalues():
    dense = make_dense((40, 40), density=0.2)
    dense += dense.T.copy()
    values, vectors, count = lobpcg_standard(BCOO.fromdense(dense), make_dense((40, 3), 1, 1))
    assert count < 60
    assert_allclose(values, np.linalg.eigvalsh(dense)[:-4:-1], rtol=1e-5)
    assert_allclose(dense @ vectors, vectors * values, atol=2e-3)


def test_invalid_operations_raise():
    mat, dense = make_bcoo((4, 4))
    with pytest.raises(NotImplementedError, match="cos"):
        sparse.sparsify(jnp.cos)(mat)
    with pytest.raises(pb.errors.ConcretizationTypeError, match="nse="):
        pb.jit(BCOO.fromdense)(dense)
    with pytest.raises(sparse.SparseEfficiencyError):
        mat.update_layout(n_batch=1)
    with pytest.raises(TypeError, match="equal size"):
        mat @ np.ones(5)
    with pytest.raises(ValueError, match="`data` must have shape"):
        BCOO((mat.data[1:], mat.indices), shape=(4, 4))
    with pytest.raises(ValueError, match="n_batch=0"):
        pb.vmap(sparse.todense)(mat)
    with pytest.raises(ValueError, match="n_batch=1"):
        pb.vmap(sparse.todense, 1)(make_bcoo((4, 4), 1)[0])
    with pytest.raises(ValueError, match="n_batch=1"):
        pb.vmap(lambda x: mat * x, out_axes=1)(dense[0])
    halve = pb.custom_jvp(lambda x: x / 2)
    halve.defjvps(lambda dx, y, x: dx)
    with pytest.raises(NotImplementedError, match="custom derivative"):
        sparse.grad(lambda x: sparse.sparsify(halve)(x).sum())(mat)


def test_jax_dialect_imports_sparse_lazily():
    script = (
        "import sys, pullback.compat.importer as i; i.install(); import jax.experimental;"
        "assert 'pullback.experimental.sparse' not in sys.modules;"
        "from jax.experimental.sparse.linalg import spsolve;"
        "from jax.experimental.sparse import BCOO; assert BCOO.fromdense([0, 1]).nse == 1"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
