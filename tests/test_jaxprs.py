"""Jaxprs hold JAX's primitives: the export of graphs, `bind`, and user-defined traces."""

import enum
import functools
import subprocess
import sys

import jax
import jax.extend.core.primitives
import jax.extend.random
import numpy as np
import pytest
from jaxpr_programs import (
    MATRIX,
    VECTOR,
    list_composite_programs,
    list_jax_only_programs,
    list_matching_programs,
)
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import lax
from pullback.compat import flattree, primitive_names, primitives
from pullback.compat.atoms import Literal
from pullback.compat.jaxpr_utils import JaxprTypeError, check_jaxpr, summarize
from pullback.compat.jaxprs import Effect, Jaxpr, JaxprEqn, dce_jaxpr, jaxpr_as_fun, make_jaxpr
from pullback.compat.primitives.base import PRIMITIVES
from pullback.compat.primitives.control_flow import create_call_primitive, eval_jaxpr_transpose
from pullback.compat.values import concrete_or_error
from pullback.core.graph import Var
from pullback.core.types import ArrayType
from pullback.extend.ad import UndefinedPrimal
from pullback.extend.core import Primitive

MATCHING_PROGRAMS = list_matching_programs(pb)
PROGRAMS = MATCHING_PROGRAMS | list_composite_programs(pb)
JAX_PROGRAMS = (
    list_matching_programs(jax) | list_composite_programs(jax) | list_jax_only_programs(jax)
)
ARGS = jnp.asarray(MATRIX), jnp.asarray(VECTOR)
PRIMITIVE_NAMES = " ".join(
    getattr(primitive_names, f"{group}_PRIMITIVES") for group in ("LAX", "LINALG", "OTHER")
).split()


@pytest.fixture(autouse=True)
def use_32_bit_jax():
    with jax.enable_x64(False):
        yield


def detach_from_graph(value):
    """Return a copy of a jaxpr or parameter that can be evaluated only by binding equations."""
    if type(value) is tuple:
        return tuple(map(detach_from_graph, value))
    if not isinstance(value, Jaxpr):
        return value
    equations = [
        equation.replace(params={k: detach_from_graph(v) for k, v in equation.params.items()})
        for equation in value.eqns
    ]
    return value.replace(eqns=equations)


def assert_leaves_close(actual, expected):
    for x, y in zip(pb.tree.leaves(actual), pb.tree.leaves(expected), strict=True):
        assert_allclose(np.asarray(x), np.asarray(y), rtol=2e-4, atol=2e-5)


def test_primitives_have_the_names_and_arity_of_jax():
    modules = jax.lax, jax.lax.linalg, jax.extend.core.primitives
    expected = {n: getattr(m, n) for m in modules for n in dir(m) if n.endswith("_p")}
    assert expected.keys() - PRIMITIVE_NAMES == {"get_p", "swap_p"}
    for name in PRIMITIVE_NAMES:
        actual = getattr(primitives, name)
        assert actual.name == expected[name].name
        assert actual.multiple_results == expected[name].multiple_results, name


@pytest.mark.parametrize("name", PROGRAMS)
def test_binding_equations_reproduces_values(name):
    jaxpr = make_jaxpr(PROGRAMS[name])(*ARGS)
    check_jaxpr(jaxpr)
    actual = jaxpr_as_fun(detach_from_graph(jaxpr))(*ARGS)
    assert [y.dtype for y in actual] == [aval.dtype for aval in jaxpr.out_avals]
    assert_leaves_close(actual, PROGRAMS[name](*ARGS))


@pytest.mark.parametrize(
    "name",
    ["activations", "cond", "custom_jvp", "custom_vjp", "fori_loop", "gather", "jit", "linalg",
     "powers", "remat", "scan", "scatter", "stop_gradient", "strides"],
)  # fmt: skip
def test_binding_equations_reproduces_gradients(name):
    def compute_gradient(f):
        return pb.grad(lambda args: sum(y.sum() for y in pb.tree.leaves(f(*args))))(ARGS)

    expected = compute_gradient(PROGRAMS[name])
    evaluate = jaxpr_as_fun(detach_from_graph(make_jaxpr(PROGRAMS[name])(*ARGS)))
    assert_leaves_close(compute_gradient(evaluate), expected)
    gradient_jaxpr = make_jaxpr(lambda: compute_gradient(PROGRAMS[name]))()
    assert_leaves_close(jaxpr_as_fun(detach_from_graph(gradient_jaxpr))(), expected)


_UNCOMPARED_PARAMETERS = {
    "bwd", "ctx_mesh", "ft_out", "fwd_jaxpr_thunk", "in_shardings", "jvp_jaxpr_fun",
    "out_shardings", "out_trees", "symbolic_zeros",
}  # fmt: skip


def describe_parameter(value):
    if hasattr(value, "eqns"):
        return list_equations(value)
    if isinstance(value, tuple):
        return tuple(map(describe_parameter, value))
    if isinstance(value, enum.Enum):
        return value.name
    return repr(value) if hasattr(value, "elts") else value


def list_equations(jaxpr):
    """Return the primitive, operand shapes and parameters of each equation, in either library."""
    descriptions = []
    for equation in jaxpr.eqns:
        params = {
            key: None if key in _UNCOMPARED_PARAMETERS else describe_parameter(value)
            for key, value in equation.params.items()
        }
        shapes = [atom.aval.shape for atom in equation.invars]
        if params.get("name") == "fft":  # JAX's lax.fft is a jit.
            descriptions += params["jaxpr"]
        else:
            descriptions.append((equation.primitive.name, shapes, params))
    return descriptions


@pytest.mark.parametrize("name", MATCHING_PROGRAMS)
def test_equations_match_jax(name):
    expected = list_equations(jax.make_jaxpr(JAX_PROGRAMS[name])(MATRIX, VECTOR))
    assert list_equations(make_jaxpr(PROGRAMS[name])(*ARGS)) == expected


def import_value(value):
    """Return a parameter, jaxpr or primitive of JAX as pullback's equivalent."""
    if isinstance(value, jax.extend.core.Jaxpr):
        return import_jaxpr(value)
    if isinstance(value, jax.extend.core.Primitive):
        return {primitive.name: primitive for primitive in PRIMITIVES.values()}[value.name]
    type_name = type(value).__name__
    if isinstance(value, enum.Enum) and hasattr(lax, type_name):
        return getattr(lax, type_name)[value.name]
    if isinstance(value, tuple) and type_name.endswith("DimensionNumbers"):
        return getattr(lax, type_name)(*value)
    if type_name == "PRNGImpl":
        return value.name
    if type_name == "FTTuple":
        return flattree.pack(flattree.nones(len(group)) for group in value.elts)
    return tuple(map(import_value, value)) if isinstance(value, tuple) else value


def import_jaxpr(jaxpr):
    @functools.cache
    def import_variable(var):
        is_key = jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.prng_key)
        return Var(ArrayType(var.aval.shape, pb.random.key(0).dtype if is_key else var.aval.dtype))

    def import_atom(atom):
        if not isinstance(atom, jax.extend.core.Literal):
            return import_variable(atom)
        value = jnp.asarray(np.asarray(atom.val, atom.aval.dtype))
        return Literal(value, value.aval)

    equations = []
    for equation in jaxpr.eqns:
        primitive, params = import_value(equation.primitive), equation.params
        if primitive.name.startswith("custom_") and "call_jaxpr" in params:  # Its rules call JAX.
            primitive, params = primitives.call_p, {"call_jaxpr": params["call_jaxpr"]}
        invars, outvars = (list(map(import_atom, xs)) for xs in (equation.invars, equation.outvars))
        params = {key: import_value(value) for key, value in params.items()}
        equations.append(JaxprEqn(invars, outvars, primitive, params))
    atoms = (map(import_atom, xs) for xs in (jaxpr.constvars, jaxpr.invars, jaxpr.outvars))
    return Jaxpr(*atoms, equations, consts=[np.asarray(x) for x in jaxpr.consts])


# JAX traces the excluded programs to primitives that it does not export.
@pytest.mark.parametrize("name", sorted(JAX_PROGRAMS.keys() - {"linalg", "random", "sorts"}))
def test_bind_accepts_the_equations_of_jax(name):
    for primitive_name in PRIMITIVE_NAMES:
        getattr(primitives, primitive_name)
    jaxpr = import_jaxpr(jax.make_jaxpr(JAX_PROGRAMS[name])(MATRIX, VECTOR))
    # pullback's own result is the cheaper oracle, and the other tests compare that with JAX.
    if name in PROGRAMS:
        expected = PROGRAMS[name](*ARGS)
    else:
        expected = jax.jit(JAX_PROGRAMS[name])(MATRIX, VECTOR)
    assert_leaves_close(jaxpr_as_fun(jaxpr)(*ARGS), expected)


def test_select_and_scatter_combines_overlapping_windows():
    select, scatter = (make_jaxpr(f)(VECTOR[0], VECTOR[0]) for f in (lax.ge, lax.mul))
    actual = primitives.select_and_scatter_p.bind(
        *map(np.float32, ([1, 5, 2, 7], [2, 3, 4], 1)), select_jaxpr=select, select_consts=(),
        scatter_jaxpr=scatter, scatter_consts=(), window_dimensions=(2,), window_strides=(1,),
        padding=((0, 0),),
    )  # fmt: skip
    assert actual.tolist() == [1, 6, 1, 4]


def test_rng_uniform_draws_new_samples_in_compiled_code():
    sample = pb.jit(lambda: primitives.rng_uniform_p.bind(2.0, 3.0, shape=(50,)))
    first, second = np.asarray(sample()), np.asarray(sample())
    assert 2 <= first.min() < first.max() < 3 and (first != second).any()


def test_shared_power_is_not_folded():
    def compute_powers(x):
        square = x**2
        return square * x, square

    jaxpr = make_jaxpr(compute_powers)(VECTOR)
    assert [equation.primitive.name for equation in jaxpr.eqns] == ["square", "mul"]


def test_effectful_user_primitive_runs_without_results():
    log_p, logged = Primitive("log"), []
    log_p.def_impl(lambda x: logged.append(float(x)) or x)
    log_p.def_effectful_abstract_eval(lambda x: (x, {Effect()}))
    log_and_negate = lambda x: [log_p.bind(x), -x][1]
    assert pb.jit(log_and_negate)(2.0) == -2 and logged == [2]
    equations = make_jaxpr(log_and_negate)(2.0).eqns
    assert [(x.primitive, bool(x.effects)) for x in equations] == [
        (log_p, True), (primitives.neg_p, False)
    ]  # fmt: skip


def test_call_primitive_evaluates_and_transposes():
    jaxpr = make_jaxpr(lambda a, v: a @ v)(*ARGS)
    assert_leaves_close(create_call_primitive("f").bind(*ARGS, call_jaxpr=jaxpr), MATRIX @ VECTOR)
    operands = ARGS[0], UndefinedPrimal(ARGS[1].aval)
    cotangents = eval_jaxpr_transpose(primitives.call_p, [VECTOR], *operands, call_jaxpr=jaxpr)
    assert cotangents[0] is None
    assert_leaves_close(cotangents[1], VECTOR @ MATRIX)


def test_concrete_or_error_reports_its_context():
    assert concrete_or_error(int, jnp.asarray(3)) == 3
    with pytest.raises(pb.errors.ConcretizationTypeError, match="the axis argument"):
        pb.jit(lambda x: concrete_or_error(int, x, "the axis argument"))(3)


def test_axis_env_binds_collectives():
    def communicate(x):
        shifted = lax.ppermute(x, "i", [(0, 1), (1, 2)])
        return lax.psum(x, "i"), lax.all_gather(x, "i"), shifted, lax.axis_index("i")

    jaxpr = make_jaxpr(communicate, axis_env=[("i", 4)])(VECTOR)
    names = {equation.primitive.name for equation in jaxpr.eqns}
    assert names >= {"psum", "all_gather", "ppermute", "axis_index"}
    actual = pb.vmap(jaxpr_as_fun(detach_from_graph(jaxpr)), axis_name="i")(MATRIX)
    shifted = np.vstack([0 * VECTOR, MATRIX[:2], 0 * VECTOR])
    expected = np.tile(MATRIX.sum(0), (4, 1)), np.tile(MATRIX, (4, 1, 1)), shifted, np.arange(4)
    assert_leaves_close(actual, expected)


def test_evaluation_sees_in_place_modification():
    jaxpr = make_jaxpr(lambda x: pb.jit(lambda y: jnp.sin(y))(x) * x)(VECTOR)
    call, product = jaxpr.eqns
    assert jaxpr.get_graph() is not None
    call.params["jaxpr"].eqns[0].primitive = primitives.cos_p
    assert_allclose(jaxpr_as_fun(jaxpr)(VECTOR)[0], np.cos(VECTOR) * VECTOR, rtol=1e-6)
    product.invars[0] = jaxpr.invars[0]
    pruned, used_inputs = dce_jaxpr(jaxpr, [True])
    assert [equation.primitive for equation in pruned.eqns] == [primitives.mul_p]
    assert used_inputs == [True]
    assert_array_equal(jaxpr_as_fun(pruned)(VECTOR)[0], VECTOR * VECTOR)


def test_check_jaxpr_rejects_malformed_equations():
    jaxpr = make_jaxpr(lambda x: jnp.sin(x).sum())(VECTOR)
    with pytest.raises(JaxprTypeError, match="undefined variable"):
        check_jaxpr(jaxpr.replace(eqns=jaxpr.eqns[::-1]))
    with pytest.raises(JaxprTypeError, match=r"should be f32\[4\]"):
        sine, total = jaxpr.eqns
        check_jaxpr(jaxpr.replace(eqns=[sine, total.replace(params={"axes": ()})]))


def test_text_and_source_info():
    def scale_sine(x):
        return 2 * jnp.sin(x)

    jaxpr = make_jaxpr(scale_sine)(VECTOR)
    assert str(jaxpr) == (
        "{ lambda ; a:f32[4]. let b:f32[4] = sin a; c:f32[4] = mul 2.0:f32[] b in (c,) }"
    )
    line = scale_sine.__code__.co_firstlineno + 1
    assert summarize(jaxpr.eqns[0].source_info).startswith(f"{__file__}:{line} ")


USER_TRACE_SCRIPT = """
import sys
import jax, jax.numpy as jnp, numpy as np
from jax.extend import core

jax.core.eval_jaxpr(jax.make_jaxpr(jnp.sin)(1.0), [], 1.0)
assert "pullback.compat.primitives" not in sys.modules

class BoxTracer(jax.core.Tracer):
    def __init__(self, trace, value):
        super().__init__(trace, jax.typeof(value))
        self.value = value

def unbox(x):
    return x.value if isinstance(x, BoxTracer) else x

class CosineTrace(jax.core.Trace):
    def __init__(self, parent_trace):
        super().__init__()
        self.parent_trace = parent_trace

    def process_primitive(self, primitive, tracers, params):
        if primitive is core.primitives.jit_p:
            with core.set_current_trace(self):
                return core.jaxpr_as_fun(params["jaxpr"])(*tracers)
        with core.set_current_trace(self.parent_trace):
            primitive = jax.lax.cos_p if primitive is jax.lax.sin_p else primitive
            return BoxTracer(self, primitive.bind(*map(unbox, tracers), **params))

    def process_custom_jvp_call(self, primitive, fun, jvp, tracers, *, symbolic_zeros):
        with core.set_current_trace(self.parent_trace):  # As in Haiku's to_dot.
            return fun.call_wrapped(*tracers)

def replace_sine(x):
    with core.take_current_trace() as parent_trace:
        assert isinstance(parent_trace, jax.core.Trace)
        trace = CosineTrace(parent_trace)
        with core.set_current_trace(trace):
            y = BoxTracer(trace, x)
            return unbox(jax.nn.relu(jax.vmap(jax.jit(jnp.sin))(y)) @ y)

x = jnp.array([0.5, 1.0, 3.0])
reference = lambda x: jax.nn.relu(jnp.cos(x)) @ x
for transform in (lambda f: f), jax.jit, jax.grad:
    np.testing.assert_allclose(transform(replace_sine)(x), transform(reference)(x), rtol=1e-6)
"""


def test_user_trace_intercepts_operations():
    command = [sys.executable, "-m", "pullback", "run", "-c", USER_TRACE_SCRIPT]
    subprocess.run(command, check=True)
