"""The text of jaxprs and pytrees, and the exception types and warnings that JAX programs expect."""

import collections
import warnings

import numpy as np
import pytest

import pullback as pb
import pullback.numpy as jnp
from pullback import lax
from pullback.compat.jaxprs import dce_jaxpr, make_jaxpr
from pullback.compat.primitives.control_flow import Inline
from pullback.core import settings
from pullback.extend.core import Primitive
from pullback.scipy import linalg, special

VECTOR = np.ones(4, np.float32)
HUGE_VECTOR = pb.ShapeDtypeStruct((2**31 + 1,), np.float32)


def apply_sine_cosine(x):
    return lax.cos(lax.sin(x))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "{ lambda ; a:f32[4]. let b:f32[4] = sin a; c:f32[4] = cos b in (c,) }"),
        ({"print_shapes": False}, "{ lambda ; a. let b = sin a; c = cos b in (c,) }"),
        (
            {"width": 30, "use_color": False},
            "{ lambda ; a:f32[4]. let\n    b:f32[4] = sin a\n    c:f32[4] = cos b\n  in (c,) }",
        ),
    ],
)
def test_jaxpr_text_matches_jax(options, expected):
    assert make_jaxpr(apply_sine_cosine)(VECTOR).pretty_print(**options) == expected


def test_jaxpr_text_gives_source_lines_on_request():
    text = make_jaxpr(apply_sine_cosine)(VECTOR).pretty_print(source_info=True)
    assert text.count(f"# {__file__}:{apply_sine_cosine.__code__.co_firstlineno + 1} ") == 2


def test_jaxpr_text_names_functions_and_omits_compiler_hints():
    @pb.custom_jvp
    def double(x):
        return x + x

    @double.defjvp
    def compute_jvp(primals, tangents):
        return double(*primals), 2 * tangents[0]

    jaxpr = make_jaxpr(lambda x: pb.jit(apply_sine_cosine)(double(x)))(VECTOR)
    for part in (
        "name=double",
        "jvp=compute_jvp",
        "jit[\n      name=apply_sine_cosine\n      jaxpr=",
    ):
        assert part in str(jaxpr)
    assert "keep_unused" not in str(jaxpr)
    assert "keep_unused" in jaxpr.pretty_print(custom_pp_eqn_rules=False)


def test_early_inlining_leaves_no_call():
    jaxpr = make_jaxpr(pb.jit(inline=Inline.JAX_EARLY)(apply_sine_cosine))(VECTOR)
    assert [equation.primitive.name for equation in jaxpr.eqns] == ["sin", "cos"]


def test_treedef_text_matches_jax():
    point = collections.namedtuple("Point", "x y")
    assert str(pb.tree.structure([point((1,), None), {"b": 2, "a": ()}])) in (
        f"PyTreeDef([CustomNode(namedtuple[Point], [(*,), None]), {{{items}}}])"
        for items in ("'a': (), 'b': *", "'b': *, 'a': ()")
    )


def test_traced_function_reports_effects_and_output_shardings():
    assert pb.jit(apply_sine_cosine).trace(VECTOR).effects == frozenset()
    assert pb.jit(lambda x: pb.debug.print("{}", x)).trace(VECTOR).effects
    sharding = pb.sharding.SingleDeviceSharding(pb.devices()[0])
    structs = pb.jit(lambda x: (x, [x]), out_shardings=sharding).eval_shape(VECTOR)
    assert [struct.sharding for struct in pb.tree.leaves(structs)] == [sharding] * 2


def test_keys_have_a_buffer_address():
    keys = pb.random.split(pb.random.key(0))
    assert keys.unsafe_buffer_pointer() != pb.random.key(1).unsafe_buffer_pointer()


def yield_argument(x):
    yield x


def copy_deleted_array():
    x = jnp.array(VECTOR)
    x.delete()
    pb.copy_to_host_async([x])


def bind_primitive_with_extra_results():
    primitive = Primitive("duplicate")
    primitive.def_abstract_eval(lambda x: [x, x])
    pb.eval_shape(primitive.bind, VECTOR)


INVALID_CALLS = [
    (TypeError, "generator", lambda: pb.jit(yield_argument)),
    (ValueError, "no keyword", lambda: pb.jit(lambda x, /: x, static_argnames="x")),
    (ValueError, "no keyword", lambda: pb.jit(lambda *xs: xs, donate_argnames="xs")),
    (TypeError, "in_axes", lambda: pb.vmap(apply_sine_cosine, {"x": 0})),
    (ValueError, "argnums", lambda: pb.pmap(max, static_broadcasted_argnums=1)(VECTOR)),
    (ValueError, "None", lambda: pb.ShapeDtypeStruct((None, 2), np.float32)),
    (ValueError, "None", lambda: pb.ShapeDtypeStruct((2,), None)),
    (ValueError, "may_alias", lambda: pb.device_put(VECTOR, donate=True, may_alias=True)),
    (RuntimeError, "deleted", copy_deleted_array),
    (ValueError, "multiple_results", bind_primitive_with_extra_results),
    (ValueError, "4 elements", lambda: pb.jit(bool)(VECTOR)),
    (TypeError, "function", lambda: lax.stop_gradient(apply_sine_cosine)),
    (ValueError, "int32", lambda: pb.eval_shape(lambda x: lax.top_k(x, 1), HUGE_VECTOR)),
    (OverflowError, "int32", lambda: pb.eval_shape(jnp.searchsorted, HUGE_VECTOR, VECTOR)),
    (ValueError, "batch_size", lambda: jnp.lexsort([VECTOR], batch_size=0)),
    (TypeError, "pair", lambda: jnp.tensordot(VECTOR, VECTOR, ([0], [0, 1]))),
    (ValueError, "one axis", lambda: jnp.fft.fft(VECTOR, axis=[0])),
    (ValueError, "strides", lambda: lax.conv(*[np.ones((1, 1, 2, 2))] * 2, [1], "SAME")),
    (TypeError, "cannot transpose", lambda: pb.linear_transpose(lambda x: 2.0 * x, 1)),
    (ValueError, "one integer", lambda: jnp.fft.fftfreq([1, 2])),
    (ValueError, "complex64", lambda: jnp.hypot(1j, 1)),
    (ValueError, "complex64", lambda: special.betaln(1j, 1)),
    (ValueError, "complex64", lambda: special.sici(1j)),
    (ValueError, "vector", lambda: linalg.convolution_matrix(1.0, 2)),
    (TypeError, "16 bits", lambda: jnp.linalg.inv(jnp.eye(2, dtype="float16"))),
    (TypeError, "common dtype", lambda: pb.random.key(0) + 1),
    (
        ValueError,
        "must return",
        lambda: lax.reduce_window(VECTOR, 0.0, lambda x, y: [x + y], (1,), (1,), "VALID"),
    ),
    (ValueError, "outvars", lambda: dce_jaxpr(make_jaxpr(apply_sine_cosine)(VECTOR), [])),
]


@pytest.mark.parametrize(("error_type", "pattern", "call"), INVALID_CALLS)
def test_invalid_call_raises(error_type, pattern, call):
    with pytest.raises(error_type, match=pattern):
        call()


@pytest.mark.parametrize(
    ("category", "call"),
    [
        (DeprecationWarning, lambda: pb.nn.one_hot(VECTOR, 3)),
        (DeprecationWarning, lambda: jnp.linalg.qr(jnp.eye(2), mode="full")),
        (DeprecationWarning, lambda: jnp.ndim([1, 2])),
        (FutureWarning, lambda: jnp.zeros(2, "int8").at[0].set(jnp.int32(1))),
    ],
)
def test_deprecated_call_warns_only_in_the_jax_dialect(category, call):
    with warnings.catch_warnings(action="error"):
        call()
    with settings.override(**settings.JAX_DIALECT), pytest.warns(category, match="deprecates"):
        call()


def test_seed_must_fit_int64_in_the_jax_dialect():
    assert pb.random.key_data(pb.random.key(2**63)).tolist() == [2**31, 0]
    with settings.override(**settings.JAX_DIALECT), pytest.raises(OverflowError, match="int64"):
        pb.random.key(2**63)


def test_weak_unsigned_result_type_is_the_default_width():
    weak = pb.ShapeDtypeStruct((), np.uint8, weak_type=True)
    pb.eval_shape(lambda x: np.testing.assert_equal(jnp.result_type(x), np.uint32), weak)
