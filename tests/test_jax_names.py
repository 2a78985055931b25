"""How `import jax` resolves names, and the less common of JAX's functions."""

import functools
import inspect
import subprocess
import sys

import jax
import jax.extend.random
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback.compat import api_util, compilation_cache, linear_util, monitoring, prng, rule_helpers
from pullback.compat.linear_call import linear_call
from pullback.experimental import mesh_utils
from pullback.extend import lowering
from pullback.extend.core import Primitive
from pullback.runtime.disk_cache import get_cache_directory
from pullback.scipy.special import lpmn, lpmn_values

IMPORT_SCRIPT = """
import importlib.metadata, importlib.util, pytest
import jax, jax.numpy as jnp, jaxlib.version, pullback
from jax._src.lax.control_flow import scan
from jax._src.numpy.lax_numpy import arange
from jax._src.typing import Array
from jaxlib.xla_client import Device

assert (scan, arange, Array, Device) == (jax.lax.scan, jnp.arange, jax.Array, jax.Device)
assert jaxlib.__loader__ is jax.__loader__
assert jaxlib.__version__ == jaxlib.version.__version__ == jax.__version__
assert "pullback" in str(importlib.metadata.distribution("jaxlib").locate_file(""))
assert importlib.metadata.version("jax") == jax.__version__

with pytest.raises(ImportError, match="name 'absent' from 'jax.lax'. This `jax` is pullback"):
    from jax.lax import absent
with pytest.raises(ModuleNotFoundError, match="If that has jaxlib.absent, pullback lacks it"):
    import jaxlib.absent
assert importlib.util.find_spec("jax.absent") is None and not hasattr(jax, "jaxlib")

x = jnp.arange(3.0)
assert x.__array_namespace__() is jnp and jnp.__array_namespace_info__().devices() == [x.device]
assert x.format.layout.major_to_minor == (0,) and jax.device_put(x, x.format).tolist() == [0, 1, 2]
assert x.device.client is jax.extend.backend.get_backend() is jax.extend.backend.backends()["cpu"]

with jax.profiler.StepTraceAnnotation("step", step_num=1):
    assert jax.profiler.annotate_function(jnp.sum, name="sum")(x) == 3

aval = jax.typeof(x)
assert aval.at_least_vspace() == aval and aval.update(shape=(2,)) == jax.typeof(x[:2])
flatten_one_level = jax.tree_util.default_registry.flatten_one_level
assert flatten_one_level([1]) == ([1], None) and flatten_one_level(1) is None

class Wrapper:
    pass
jax.interpreters.xla.canonicalize_dtype_handlers[Wrapper] = lambda wrapper: 4.0
assert jax.jit(jnp.sqrt)(Wrapper()) == 2
"""


def test_private_paths_jaxlib_and_import_errors():
    subprocess.run([sys.executable, "-m", "pullback", "run", "-c", IMPORT_SCRIPT], check=True)


def test_linear_util_composes_transformations_and_caches_auxiliary_outputs():
    @linear_util.transformation_with_aux
    def scale_input(factor, x):
        result = yield (factor * x,), {}
        yield result, "aux"

    @linear_util.cache
    def call_wrapped(fun, x):
        arguments.append(x)
        return fun.call_wrapped(x)

    arguments, add = [], lambda x, y: x + y
    for factor, expected in [(2, 7), (2, 7), (3, 10)]:
        fun, get_aux = scale_input(linear_util.wrap_init(add, {"y": 1}), factor)
        with pytest.raises(linear_util.StoreException):
            get_aux()
        assert (call_wrapped(fun, 3), get_aux()) == (expected, "aux")
    assert arguments == [3, 3]


def test_api_util_selects_arguments():
    f = lambda a, b, c: (a, b, c)
    partial, args = api_util.argnums_partial(linear_util.wrap_init(f), (2, 0), (1, 2, 3))
    assert args == (3, 1) and partial.call_wrapped("c", "a") == ("a", 2, "c")
    assert api_util.infer_argnums_and_argnames(inspect.signature(f), None, "b") == ((1,), ("b",))
    assert api_util.flatten_axes("f", pb.tree.structure(([1, 2], 3)), (0, None)) == [0, 0, None]


def test_monitoring_notifies_only_registered_listeners():
    events = []
    monitoring.register_scalar_listener(listener := lambda *args: events.append(args))
    monitoring.record_scalar("size", 3)
    monitoring.record_event("other")
    monitoring.unregister_scalar_listener(listener)
    monitoring.record_scalar("size", 4)
    assert events == [("size", 3)]


def test_linear_call_uses_custom_transpose():
    def f(scale, x):  # The transpose is deliberately 10 times too large.
        return linear_call(lambda r, x: r * x, lambda r, ct: 10 * scale * ct, scale, x)

    scales, xs = jnp.array([2.0, 3.0]), jnp.array([5.0, 7.0])
    for transform in (lambda f: f, pb.jit):
        assert transform(pb.vmap(f))(scales, xs).tolist() == [10, 21]
        gradients = transform(pb.grad(lambda *args: pb.vmap(f)(*args).sum(), (0, 1)))(scales, xs)
        assert [gradient.tolist() for gradient in gradients] == [[5, 7], [20, 30]]


@pytest.mark.parametrize("start", [1, -4])
def test_dynamic_slice_index_matches_static_slice(start):
    x, ds = np.arange(5 * 3 * 6).reshape(5, 3, 6), pb.ds
    first, last = slice(start, start + 2), slice(start, start + 3)
    for make_index, static_index in [
        (lambda i: ds(i, 2), first),
        (lambda i: (ds(i, 2), slice(None, None, -2), ds(i, 3)), (first, np.s_[::-2], last)),
        (lambda i: (..., None, i % 2, ds(i, 3)), (..., None, start % 2, last)),
    ]:
        read = lambda i, make_index=make_index: jnp.asarray(x)[make_index(i)]
        write = lambda i, make_index=make_index: jnp.asarray(x).at[make_index(i)].set(-1)
        expected = x.copy()
        expected[static_index] = -1
        assert_array_equal(read(start), x[static_index])
        assert_array_equal(pb.jit(read)(start), x[static_index])
        assert_array_equal(pb.jit(write)(start), expected)


def test_dynamic_slice_index_out_of_bounds():
    x = jnp.arange(5)
    assert pb.jit(lambda i: x.at[pb.ds(i, 2)].get(mode="clip"))(4).tolist() == [3, 4]
    assert_array_equal(pb.jit(lambda i: x.at[pb.ds(i, 2)].set(9, mode="drop"))(4), x)
    with pytest.raises(IndexError, match="Index 5 is out of bounds"):
        pb.jit(lambda i: x[pb.ds(i, 2)])(4)


def test_fwd_and_bwd_split_vjp():
    forward, backward = pb.fwd_and_bwd(lambda x, y: (x * y, x), argnums=1, has_aux=True)
    product, f_vjp, aux = forward(2.0, 3.0)
    assert (product, aux, backward(f_vjp, 5.0)) == (6, 2, 10)


def test_legendre_tables_match_scipy():
    z = np.array([-1.0, -0.4, 0.0, 0.3, 0.999, 1.0])
    table = scipy.special.assoc_legendre_p_all(5, 5, z, diff_n=1)[:, :, :6].swapaxes(1, 2)
    assert_allclose(lpmn(5, 5, z)[0], table[0], atol=1e-12)
    assert_allclose(lpmn(5, 5, z)[1], table[1], atol=1e-11)
    normalized = scipy.special.sph_legendre_p_all(5, 5, np.arccos(z))[0, :, :6].swapaxes(0, 1)
    assert_allclose(lpmn_values(5, 5, z, True), normalized, atol=1e-13)


def test_threefry_2x32_matches_jax():
    key, counters = np.array([1, 2], np.uint32), np.arange(15, dtype=np.uint32).reshape(3, 5)
    expected = jax.extend.random.threefry_2x32(key, counters)
    assert_array_equal(prng.threefry_2x32(key, counters), expected)
    keys = prng.seed_with_impl(prng.threefry_prng_impl, np.array([3, 4]))
    assert pb.random.key_data(keys).tolist() == [[0, 3], [0, 4]]


def test_ragged_all_to_all_writes_received_slices():
    operands, outputs = np.array([[1, 2, 2], [3, 4, 0]]), np.full((2, 4), -1)
    offsets_and_sizes = np.array(
        [[[0, 1], [0, 1]], [[1, 2], [1, 1]], [[0, 0], [1, 2]], [[1, 1], [2, 1]]]
    )
    exchange = pb.vmap(lambda *args: pb.lax.ragged_all_to_all(*args, axis_name="i"), axis_name="i")
    actual = exchange(operands, outputs, *offsets_and_sizes)
    assert actual.tolist() == [[1, 3, -1, -1], [2, 2, 4, -1]]


def test_sharding_queries_on_one_device(capsys):
    x, (device,) = jnp.ones((2, 3)), pb.devices()
    (shard,) = x.global_shards
    assert shard.replica_id == 0 and x.sharding.devices_indices_map(x.shape) == {
        device: shard.index
    }
    pb.debug.visualize_array_sharding(x)
    assert capsys.readouterr().out == "| CPU 0 |\n"
    mesh = pb.sharding.Mesh(mesh_utils.create_hybrid_device_mesh((1, 1), (1, 1)), ("a", "b"))
    assert (mesh.auto_axes, mesh.explicit_axes, mesh.are_all_axes_auto) == (("a", "b"), (), True)
    with pb.set_mesh(mesh):
        sum_rows = lambda x: pb.lax.psum(x.sum(1), "b")
        assert pb.smap(sum_rows, in_axes=1, out_axes=None, axis_name="b")(x).tolist() == [3, 3]


def test_set_cache_dir_selects_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", "")
    compilation_cache.set_cache_dir(tmp_path)
    assert get_cache_directory() == str(tmp_path)
    compilation_cache.reset_cache()
    assert get_cache_directory() != str(tmp_path)


def test_environment_info_names_numpy_version():
    assert f"numpy:  {np.__version__}\n" in pb.print_environment_info(return_string=True)


def test_live_arrays_includes_results_of_compiled_code():
    x = pb.jit(jnp.sin)(jnp.ones(3))
    assert any(array is x for array in pb.live_arrays())
    x.delete()
    assert not any(array is x for array in pb.live_arrays())


def make_primitive(function):
    primitive = Primitive("example")
    primitive.def_impl(functools.partial(rule_helpers.apply_primitive, primitive))
    primitive.def_abstract_eval(lambda *types: pb.eval_shape(function, *types))
    lowering.register_lowering(primitive, lowering.lower_fun(function, multiple_results=False))
    return primitive


def test_rule_helpers_define_derivatives_and_batching():
    exp_p, triple_p, multiply_p = map(make_primitive, [jnp.exp, lambda x: 3 * x, jnp.multiply])
    rule_helpers.defjvp2(exp_p, lambda dx, y, x: dx * y)
    rule_helpers.deflinear(triple_p, lambda ct: [3 * ct])
    rule_helpers.defbilinear(multiply_p, lambda ct, x, y: ct * y, lambda ct, x, y: ct * x)
    rule_helpers.defbroadcasting(multiply_p)
    f = lambda x: multiply_p.bind(exp_p.bind(x), triple_p.bind(x))
    assert_allclose(pb.grad(f)(2.0), 9 * np.exp(2), rtol=1e-6)
    products = pb.vmap(multiply_p.bind, (0, None))(jnp.arange(2), jnp.arange(3))
    assert products.tolist() == [[0, 0, 0], [0, 1, 2]]
    assert rule_helpers.broadcast(np.arange(2), 3, 1).tolist() == [[0, 0, 0], [1, 1, 1]]


def test_nested_jit_accepts_shape_dtype_struct_argument():
    reshape_like = pb.jit(lambda x, struct: x.reshape(struct.shape))
    struct = pb.ShapeDtypeStruct((2, 1), "float32")
    assert pb.jit(lambda x: reshape_like(x, struct))(jnp.arange(2)).tolist() == [[0], [1]]
    with pytest.raises(TypeError, match="ShapeDtypeStruct"):
        reshape_like(jnp.arange(2), struct)


def test_uniform_without_shape_accepts_bounds_of_one_element():
    bounds = {"minval": np.float32([1]), "maxval": np.float32([5])}
    actual = pb.random.uniform(pb.random.key(0), **bounds)
    assert_array_equal(actual, jax.random.uniform(jax.random.key(0), **bounds), strict=True)
    with pytest.raises(ValueError, match="needs parameters that broadcast"):
        pb.random.uniform(pb.random.key(0), maxval=np.float32([1, 2]))
