"""Dtypes, methods, properties and errors of `pullback.numpy` that `table` does not cover."""

import math
import pickle
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import grad, jit, lax
from pullback.core.settings import JAX_DIALECT, override

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_import_does_not_load_slow_dependencies():
    code = (
        "import sys, pullback.numpy; print({'ml_dtypes', 'scipy', 'opt_einsum'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_scalar_types_construct_arrays_and_act_as_dtypes():
    assert repr(jnp.float32(2)) == "Array(2., dtype=float32)"
    assert jnp.bfloat16([1.5]).dtype == jnp.bfloat16 == ml_dtypes.bfloat16
    assert np.zeros(1, jnp.int8).dtype == np.int8
    assert {np.float32: "found"}[jnp.float32] == "found"
    assert jnp.float32 != jnp.int32 and isinstance(np.float32(1), jnp.float32)
    assert pickle.loads(pickle.dumps((jnp.bool_, jnp.add, jnp.sum))) == (
        jnp.bool_,
        jnp.add,
        jnp.sum,
    )
    assert (jnp.finfo(jnp.bfloat16).eps, jnp.iinfo(jnp.int8).max) == (2**-7, 127)


@pytest.mark.parametrize(
    "query",
    [
        lambda m: [m.issubdtype(d, k) for d in (m.bfloat16, int, "uint8", m.bool_, m.floating)
                   for k in (m.floating, m.number, m.integer, m.bfloat16, m.float32, m.generic)],
        lambda m: [m.isdtype(m.bfloat16, k) for k in ("numeric", "integral", ("bool", m.bfloat16))],
        lambda m: [m.result_type(*xs) for xs in [(1, m.int8), (float, "float16"), (X, 1j), (None,),
                   (m.asarray(1.0), m.bfloat16), (np.ones(1),), (True,)]],
        lambda m: [m.promote_types(*xs) for xs in [("f8", "f4"), (int, "i1"), ("f2", m.bfloat16)]],
        lambda m: [m.isscalar(x) for x in (1, m.ones(()), m.ones(1), [1], "a", None)],
        lambda m: [(m.iscomplexobj(x), m.isrealobj(x)) for x in (1j, [1j], X, None)],
        lambda m: [m.can_cast(m.int8, m.float32), m.iterable(m.ones(())), m.iterable(m.ones(1))],
        lambda m: [(x.dtype, x.weak_type) for x in (
            m.array(1), m.array([1.0]), m.array([np.int8(1), 1]), m.array(1.0, float), m.sin(1),
            m.full(2, 1.0), m.zeros_like(1.0), m.stack([1, 2]), m.sum(1.0), m.max(1), m.arange(2.0),
            m.where(True, 1, 2.0), m.cumsum(1.0), m.full(2, 1.0).at[0].set(m.float32(1)),
            m.full(2, 1.0)[0], m.full(2, -1, "uint8"), m.array([]), m.mean(m.ones(2, m.bfloat16)))],
        lambda m: [x.tolist() for x in (
            m.mgrid[:2, 0:1:3j], *m.ogrid[:2, 1:3], m.mgrid[1:3], m.r_[1, 2:4, m.ones(1)],
            m.r_["0,2,0", :2, 5], m.r_["c", :2], m.c_[:2, m.ones((2, 2))], m.ones(4)[m.s_[::2]])],
    ],
)  # fmt: skip
def test_dtype_queries_and_index_tricks_match_jax(query):
    with override(**JAX_DIALECT):
        assert query(jnp) == query(jax.numpy)


def test_64_bit_dtypes_are_narrowed_only_in_jax_dialect():
    int64_values = np.array([5_000_000_000])
    assert (
        jnp.asarray(int64_values).tolist()
        == jnp.array([int64_values[0]]).tolist()
        == [5_000_000_000]
    )
    assert jnp.sum(int64_values).dtype == jnp.arange(2, dtype=jnp.int64).dtype == np.int64
    with override(**JAX_DIALECT):
        assert jnp.zeros(1, jnp.float64).dtype == jnp.asarray(np.ones(1)).dtype == np.float32


def test_array_does_not_alias_source_or_dlpack_consumer():
    source = np.zeros(256, np.float32)
    arrays = [jnp.asarray(source), jnp.from_dlpack(source), jnp.frombuffer(source, np.float32)]
    source[0] = 1
    np.from_dlpack(arrays[0])[1] = 1
    assert not np.any(arrays)


def test_fromfile_reads_binary_values(tmp_path):
    X.tofile(tmp_path / "numbers")
    assert_array_equal(jnp.fromfile(tmp_path / "numbers", np.float32), X.ravel())


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: (x.T, x.mT, x.real, x.imag, x.itemsize, x.nbytes, x.flatten("F"), x.copy()),
        lambda x: (x.reshape(3, 2), x.reshape((-1,)), x.transpose(), x.transpose(1, 0)),
        lambda x: (x.sum(1), x.clip(1, 2), x.dot(x.T), x.astype("int8"), x.std(), x.repeat(2, 0)),
        lambda x: (x.argsort(), x.compress(np.array([False, True]), 0), *x.nonzero()),
        lambda x: (x @ X.T, X.T @ x, *divmod(x, 4), *divmod(7, x + 1), *x, 4 in x[1], 4 in x[0]),
        lambda x: (np.sum(x), np.mean(x, 0), np.max(x), np.clip(x, 1, 2), np.reshape(x, 6)),
        lambda x: (np.transpose(x), np.argmax(x), np.round(x), np.cumsum(x), np.var(x)),
        lambda x: (x[0, 1].view("i4"), x.view(np.uint8), x.view("u1").view("i2"), x.tobytes()),
        lambda x: (x[:, :2].copy().view(np.complex64), (x * 1j).view("f4"), (x > 2).view("i1")),
        lambda x: (x.byteswap(), (x * 1j).byteswap(), x.astype("i1").byteswap()),
    ],
)  # fmt: skip
def test_methods_match_numpy(operation):
    for actual, expected in zip(operation(jnp.asarray(X)), operation(X), strict=True):
        assert_array_equal(actual, expected)


def test_round_and_array_api_protocols():
    assert repr(round(jnp.float32(2.5))) == "Array(2, dtype=int32)"
    assert round(jnp.float32(0.26), 1) == np.float32(0.3)
    namespace = jnp.ones(1).__array_namespace__()
    assert namespace is jnp
    info = namespace.__array_namespace_info__()
    assert info.default_dtypes()["integral"] == np.int32
    assert list(info.dtypes(kind="complex floating")) == ["complex64", "complex128"]


def differentiate(f, order):
    return differentiate(grad(f), order - 1) if order else f


def test_sinc_higher_derivatives_near_zero():
    expected = [1, 0, -(math.pi**2) / 3, 0, math.pi**4 / 5]
    assert_allclose([differentiate(jnp.sinc, n)(0.0) for n in range(5)], expected, 1e-6)
    assert_allclose(grad(jnp.sinc)(1e-6), expected[2] * 1e-6, 1e-6)


@pytest.mark.parametrize("run", [lambda f: f, jit])
def test_logaddexp_is_smooth_at_ties_and_finite_at_infinities(run):
    softplus = lambda x: jnp.logaddexp(x, 0.0)
    assert [run(differentiate(softplus, n))(0.0) for n in (1, 2, 3)] == [0.5, 0.25, 0]
    derivatives = run(grad(jnp.logaddexp, (0, 1)))
    assert derivatives(-np.inf, -np.inf) == derivatives(np.inf, np.inf) == (0.5, 0.5)
    assert derivatives(-np.inf, 3.0) == derivatives(3.0, np.inf) == (0, 1)


def test_library_functions_work_under_strict_promotion():
    z, mask = jnp.asarray(X * 1j), jnp.asarray(X > 0)
    run_operations = lambda: [
        jnp.eye(2), jnp.tril(z[None]), z.var(where=mask), jnp.geomspace(z[1], z[1] * 2, 3),
        jnp.round(jnp.int8(25), -1), z.at[np.int8([[0]]), np.int32([3])].get(fill_value=0),
    ]  # fmt: skip
    with override(numpy_dtype_promotion="strict", numpy_rank_promotion="raise"):
        strict_results = run_operations()
    for actual, expected in zip(strict_results, run_operations()):
        assert_array_equal(actual, expected, strict=True)


def test_gradients_at_singular_points():
    assert grad(jnp.hypot, (0, 1))(0.0, 0.0) == (0, 0)
    assert grad(lambda x: jnp.std(x) ** 2)(jnp.ones(2)).tolist() == [0, 0]
    assert grad(jnp.ldexp)(0.0, 3) == 8
    assert grad(lambda x: jnp.select([x > 0], [jnp.log(x)], x))(0.0) == 1
    assert grad(lambda x: jnp.sum(jnp.sqrt(x), where=x > 0))(jnp.array([0.0, 4.0])).tolist() == [
        0,
        0.25,
    ]


@st.composite
def einsum_cases(draw):
    sizes = dict(zip("abcd", draw(st.tuples(*[st.integers(0, 3)] * 4))))
    operand_labels = draw(st.lists(st.text("abcd", max_size=3), min_size=1, max_size=4))
    used = sorted(set("".join(operand_labels)))
    output = "".join(draw(st.permutations(used))[: draw(st.integers(0, len(used)))])
    operands = []
    for labels in operand_labels:
        broadcast = draw(st.sampled_from("abcd    "))
        shape = [1 if label == broadcast else sizes[label] for label in labels]
        operands.append(np.arange(math.prod(shape), dtype=np.int32).reshape(shape) - 2)
    return f"{','.join(operand_labels)}->{output}", operands


@settings(max_examples=100)
@given(einsum_cases())
def test_einsum_matches_numpy(case):
    subscripts, operands = case
    expected = np.einsum(subscripts, *operands)  # Integer addition is associative.
    for options in {}, {"optimize": False}, {"_dot_general": lax.dot_general}:
        assert_array_equal(jnp.einsum(subscripts, *operands, **options), expected, strict=True)


def test_einsum_accepts_einsum_path_result():
    operands = "ij,jk,k->i", X, X.T @ X, X[0]
    path, _ = jnp.einsum_path(*operands)
    assert path[0] == (1, 2)
    assert_array_equal(jnp.einsum(*operands, optimize=path), np.einsum(*operands))


@pytest.mark.parametrize(
    "product",
    [
        jnp.matmul,
        jnp.dot,
        jnp.inner,
        lambda a, b: jnp.tensordot(a, b, (0, 1)),
        lambda a, b: jnp.einsum("bij,ki->kbj", a, b),
    ],
)
def test_product_traces_to_single_node(product):
    graph = pullback.make_jaxpr(product)(jnp.ones((3, 3, 3)), jnp.ones((3, 3))).graph
    assert len(graph.nodes) == 1


def test_frompyfunc_supports_ufunc_methods():
    digits = jnp.frompyfunc(lambda a, b: 10 * a + b, 2, 1, identity=0)
    x = jnp.array([1, 2, 3])
    assert (digits.reduce(x), digits.reduce(x[:0]), digits.reduce(x, where=x != 2)) == (123, 0, 13)
    assert digits.accumulate(x).tolist() == [1, 12, 123]
    assert digits.reduceat(x, jnp.array([0, 2])).tolist() == [12, 3]
    assert digits.at(x, jnp.array([0, 0]), jnp.array([4, 5]), inplace=False).tolist() == [145, 2, 3]


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "pattern"),
    [
        (lambda x: x @ x, TypeError, r"3 and 2.*f32\[2,3\].*x @ x\.T"),
        (lambda x: jnp.dot(x, x[:, 0]), TypeError, r"\.T @"),
        (lambda x: x @ 2, ValueError, "1 or more dimensions"),
        (lambda x: jnp.ones((2, 1, 3)) @ jnp.ones((4, 3, 1)), ValueError, r"f32\[4,3,1\]"),
        (lambda x: jnp.einsum("ij,jk", x, x), ValueError, r"'j' has sizes 3 and 2.*`x`"),
        (lambda x: jnp.einsum("i", x), ValueError, "does not name 2 axes"),
        (lambda x: jnp.einsum("ij->k", x), ValueError, "label of the output"),
        (lambda x: jnp.einsum("ij,jk", x), ValueError, "names 2 operands"),
        (lambda x: jnp.mean([1.0, 2.0]), TypeError, r"list.*jnp.array\("),
        (lambda x: jnp.sin([1.0]), TypeError, "sin needs arrays"),
        (lambda x: x.sum(2), ValueError, "axis 2 is out of bounds"),
        (lambda x: x[:0].max(), ValueError, "initial="),
        (lambda x: x[:0].argmin(), ValueError, "empty axis"),
        (lambda x: jnp.sum(x, out=x), NotImplementedError, "immutable"),
        (lambda x: jnp.sum(x, where=x), ValueError, "booleans"),
        (lambda x: x.reshape(4, -1), TypeError, r"6 elements to \[4,-1\]"),
        (lambda x: x.reshape(-1, -1), TypeError, "One of them"),
        (lambda x: x.transpose(0), TypeError, "permutation"),
        (lambda x: x.squeeze(0), ValueError, "not 1"),
        (lambda x: jnp.broadcast_to(x, (3,)), ValueError, r"f32\[2,3\] to \[3\]"),
        (lambda x: jnp.concatenate([x, x.T]), TypeError, r"f32\[2,3\].*f32\[3,2\]"),
        (lambda x: jnp.concatenate(x, x), TypeError, r"concatenate\(\[a, b\]\)"),
        (lambda x: jnp.stack([x, x[0]]), ValueError, "same shape"),
        (lambda x: jnp.split(x, 2, 1), ValueError, "array_split"),
        (lambda x: jnp.where(x > 0, x.T, 0), TypeError, "broadcasting"),
        (lambda x: jnp.zeros(2, 3), TypeError, r"zeros\(\(2, 3\)\)"),
        (lambda x: jnp.array([[1], [1, 2]]), ValueError, "inhomogeneous"),
        (lambda x: jnp.array([1, None]), ValueError, "None"),
        (lambda x: jnp.array({"w": x}), TypeError, "dict"),
        (lambda x: jnp.array([2**31]), OverflowError, "int64"),
        (lambda x: jnp.arange(2**31 - 1, 2**31 + 1), OverflowError, "int64"),
        (lambda x: jit(jnp.arange)(3), TypeError, "static_argnames"),
        (lambda x: jit(jnp.repeat)(x, 2), TypeError, "total_repeat_length"),
        (lambda x: jnp.pad(x, -1), ValueError, "negative"),
        (lambda x: jnp.pad(x, [1, 2, 3]), ValueError, "a pair"),
        (lambda x: jnp.pad(x, 1, "edge", end_values=1), ValueError, "end_values"),
        (lambda x: x.view(np.complex64), ValueError, "whole elements"),
        (lambda x: jnp.subtract.reduce(x[:0]), ValueError, "no identity"),
    ],
)
def test_errors_include_source_line_and_fix(invalid_call, error_type, pattern):
    with pytest.raises(error_type, match=f"(?s){pattern}") as raised:
        invalid_call(jnp.asarray(X))
    assert "test_numpy.py:" in str(raised.value)


def test_scalar_formats_as_python_number():
    third = pullback.numpy.float32(1 / 3)
    assert f"{third} {third:.2f} {third[None]}" == "0.3333333432674408 0.33 [0.33333334]"


def count_graph_operands(f, *args):
    return sum(len(node.inputs) for node in pullback.make_jaxpr(f)(*args).graph.nodes)


@pytest.mark.parametrize(
    "name", ["concatenate", "stack", "hstack", "vstack", "dstack", "column_stack"]
)
def test_concatenating_rows_of_one_array_has_small_graph(name):
    rows = np.arange(3000, dtype=np.float32).reshape(500, 2, 3)
    assert count_graph_operands(getattr(jnp, name), rows) < 9
    assert_array_equal(getattr(jnp, name)(rows), getattr(np, name)(rows), strict=True)


@pytest.mark.parametrize(
    "options",
    [{"mode": "wrap"}]
    + [{"mode": m, "reflect_type": t} for m in ("reflect", "symmetric") for t in ("even", "odd")],
)
def test_wide_padding_of_short_axis_has_small_graph(options):
    x, pad = np.int32([1, 5, 2]), lambda x: jnp.pad(x, (1000, 777), **options)
    assert count_graph_operands(pad, x) < 300
    assert_array_equal(pad(x), np.pad(x, (1000, 777), **options), strict=True)


def test_poly_and_polydiv_are_not_unrolled():
    roots, quotient = np.float32([1, -1, 2, *[0] * 300]), np.arange(300, dtype=np.float32) % 7 - 3
    divisor = np.float32([2, -1, 3])  # Small integers, so there is no rounding.
    dividend = np.polyadd(np.polymul(quotient, divisor), np.float32([4, 5]))
    assert (
        count_graph_operands(jnp.poly, roots) < 20
        and count_graph_operands(jnp.polydiv, dividend, divisor) < 20
    )
    assert_array_equal(jnp.poly(roots), np.poly(roots))
    actual, remainder = jnp.polydiv(dividend, divisor)
    assert (actual.tolist(), remainder.tolist()) == (quotient.tolist(), [*[0] * 300, 4, 5])


def test_weighted_quantile_uses_binary_search_and_skips_zero_weights():
    x, q = np.arange(300, dtype=np.float32)[::-1], np.arange(65, dtype=np.float32) / 64
    options = {"method": "inverted_cdf", "weights": np.float32((x >= 20) & (x < 276))}
    quantiles = lambda x: jnp.quantile(x, q, **options)
    assert "65,300" not in str(pullback.make_jaxpr(quantiles)(x))
    for f in quantiles, jit(quantiles):
        assert_array_equal(f(x), np.quantile(x, q, **options))


@pytest.mark.parametrize("size", range(1, 6))
@pytest.mark.parametrize("reverse", [False, True])
def test_cumulative_ops_on_short_axis_match_numpy(size, reverse):
    x, order = np.random.default_rng(size).integers(-9, 9, (33, size, 2)), -1 if reverse else 1
    for function, ufunc in (
        (lax.cumsum, np.add),
        (lax.cumprod, np.multiply),
        (lax.cummax, np.maximum),
    ):
        actual = jit(function, static_argnums=(1, 2))(x, 1, reverse)
        assert_array_equal(actual, ufunc.accumulate(x[:, ::order], 1)[:, ::order], strict=True)


@pytest.mark.parametrize("size", [7, 300])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["cumprod", "cummax", "cummin"])
def test_cumulative_op_gradients_match_jax_at_zeros_and_ties(name, size, reverse):
    x, weights = np.random.default_rng(size).choice(np.float32([-1, 1, 1]), (2, size))
    x[size // 2] = 0
    derivative = lambda m: m.jit(m.grad(lambda x: getattr(m.lax, name)(x, 0, reverse) @ weights))(x)
    assert_array_equal(derivative(pullback), derivative(jax))
