"""The adapters for JAX's internal APIs, and `pullback compare`."""

import pkgutil
import subprocess
import sys
from importlib.util import find_spec

import jax
import numpy as np
import pytest

import pullback as pb
import pullback.numpy as jnp
from pullback import sharding
from pullback.compat import comparison, jaxprs, linear_util, traces
from pullback.compat.importer import IMPORTER
from pullback.compat.placeholders import make_placeholder
from pullback.export import is_symbolic_dim, symbolic_shape

MODULE_MAP_SCRIPT = """
import importlib, jax, pytest
from pullback.compat.module_map import REEXPORTS, PLACEHOLDERS, MODULE_ALIASES

def import_facade(key):
    return importlib.import_module(key if key.startswith("jaxlib") else f"jax.{key}".rstrip("."))

for inner in [*MODULE_ALIASES, *REEXPORTS]:
    module = import_facade(inner)
    assert all(hasattr(module, name) for name in module.__all__), inner
for inner, names in PLACEHOLDERS.items():
    module = import_facade(inner)
    for name in names.split():
        stand_in = getattr(module, name.removesuffix("()"))
        with pytest.raises(NotImplementedError, match=name.strip("()") + " is not supported"):
            stand_in()()
assert not hasattr(jax.core, "get_aval")

closed = jax.make_jaxpr(lambda x: jax.jit(jax.numpy.sin)(x) * 2)(1.0)
call, product = closed.jaxpr.eqns
assert call.primitive is jax.extend.core.primitives.jit_p and product.invars[1].val == 2
assert call.primitive.bind(0.0, **call.params) == [0] and product.primitive.bind(3.0, 2.0) == 6
assert jax.core.eval_jaxpr(closed.jaxpr, closed.consts, 0.0) == [0]
"""


def test_mapped_modules_import_and_placeholders_raise():
    subprocess.run([sys.executable, "-m", "pullback", "run", "-c", MODULE_MAP_SCRIPT], check=True)


def test_internal_modules_are_not_importable_from_jax():
    names = [module.name for module in pkgutil.iter_modules(pb.__path__)]
    importable = [name for name in names if IMPORTER.find_spec(f"jax.{name}")]
    assert "numpy" in importable
    assert [n for n in importable if not hasattr(jax, n) and not find_spec(f"jax.{n}")] == []


def test_placeholder_supports_isinstance_and_raises_as_dtype():
    unsupported = make_placeholder("jax.numpy.float8_e5m2", is_callable=False)
    assert not isinstance(1, unsupported | str) and not hasattr(unsupported, "shape")
    with pytest.raises(NotImplementedError, match="float8_e5m2 is not supported"):
        jnp.zeros(2, unsupported)


def test_eval_jaxpr_takes_consts_and_checks_argument_types():
    closed = pb.make_jaxpr(lambda x: x * jnp.asarray(np.arange(2.0, dtype="f4")))(jnp.ones(2))
    jaxpr = jaxprs.Jaxpr.from_graph(closed.graph, len(closed.consts))
    total = lambda constant: jaxprs.eval_jaxpr(jaxpr, [constant], jnp.full(2, 3.0))[0].sum()
    assert pb.grad(total)(jnp.ones(2)).tolist() == [3, 3]
    with pytest.raises(TypeError, match=r"given +\[f32\[3\]"):
        total(jnp.ones(3))


def test_trace_state_changes_only_inside_transform():
    outside, seen = traces.get_opaque_trace_state(), []
    pb.jit(lambda: seen.extend([traces.get_opaque_trace_state(), traces.trace_state_clean()]))()
    assert seen[0] != outside == traces.get_opaque_trace_state()
    assert traces.trace_state_clean() and not seen[1]


def test_partial_eval_tracks_known_outputs_through_jit():
    f = linear_util.wrap_init(pb.jit(lambda x, y: (x + 1, x * y)))
    partial_values = [
        traces.PartialVal.known(2.0),
        traces.PartialVal.unknown(pb.typeof(jnp.ones(3))),
    ]
    _, (first, second), _ = traces.trace_to_jaxpr_nounits(f, partial_values)
    assert first == (None, 3) and second.aval.shape == (3,)


def test_eval_shape_propagates_symbolic_dimensions():
    x = pb.ShapeDtypeStruct(symbolic_shape("batch, 6"), "float32")
    rows, columns = pb.eval_shape(lambda x: x.reshape(-1, 2), x).shape
    assert is_symbolic_dim(rows) and columns == 2
    with pytest.raises(TypeError, match="The size `batch` is unknown"):
        pb.make_jaxpr(jnp.sin)(x)


def test_eval_shape_passes_through_shape_dtype_struct():
    struct = pb.ShapeDtypeStruct((2,), "int32")
    assert pb.eval_shape(lambda: {"a": struct}) == {"a": struct}


def test_unbatched_callback_in_batched_cond_needs_no_vmap_method():
    run_callback = lambda: pb.pure_callback(lambda: np.float32(5), jnp.float32(0))
    select_branch = pb.vmap(
        lambda predicate: pb.lax.cond(predicate, run_callback, lambda: jnp.float32(1))
    )
    assert select_branch(jnp.array([True, False])).tolist() == [5, 1]


def test_mesh_program_runs_on_one_device():
    mesh = pb.make_mesh((pb.device_count(),), ("data",))
    x = pb.device_put(np.arange(4.0), pb.NamedSharding(mesh, pb.P("data")))
    with pb.set_mesh(mesh):
        assert sharding.get_abstract_mesh().shape == {"data": 1}
        total = pb.shard_map(lambda x: pb.lax.psum(x.sum(), "data"), out_specs=pb.P())
        assert pb.jit(total)(x) == 6
    assert sharding.get_abstract_mesh().empty and x.sharding.is_fully_replicated
    assert pb.typeof(x).sharding.spec == pb.P(None)
    with pytest.raises(ValueError, match=r"needs 2 devices, but device_count\(\) is 1"):
        pb.make_mesh((2,), ("data",))


def test_partition_spec_normalization_and_concatenation():
    P = pb.P
    assert {P(("x",), (), ["y", "z"])} == {P("x", None, ("y", "z"))}
    concatenated = [P("x") + P(None), P("x") + (None,), ("x",) + P(None)]  # noqa: RUF005
    assert list(map(repr, concatenated)) == ["P('x', None)"] * 3


@pytest.mark.parametrize("shape", [None, (2,), {"a": (2,), "b": None}])
def test_process_local_data_broadcasts_global_shape_over_pytree(shape):
    data_sharding = pb.NamedSharding(pb.make_mesh((1,), ("data",)), pb.P("data"))
    arrays = pb.make_array_from_process_local_data(
        data_sharding, {"a": np.ones(2), "b": np.zeros(2)}, shape
    )
    assert (arrays["a"].tolist(), arrays["b"].tolist()) == ([1, 1], [0, 0])


def test_pmap_in_axes_may_omit_trailing_static_arguments():
    f = pb.pmap(lambda x, n: x * n, in_axes=(0,), static_broadcasted_argnums=1)
    assert f(jnp.ones(1), 3).tolist() == [3]


@pytest.mark.parametrize(
    ("actual", "expected", "should_match"),
    [
        ("[1.   2.25]", "[0.9999999 2.25     ]", True),
        ("1e-05", "1.0000001e-05", True),
        ("loss 0.121", "loss 0.120", True),
        ("1.5e-05", "1.5e-06", False),
        ("[1. 2.]", "[2. 2.]", False),
        ("0.5", "0.6", False),
        ("0.122", "0.120", False),
        ("-688.701", "-688.646", True),
        ("688.646", "-688.646", False),
        ("1 23", "12 3", False),
        ("nan", "0.5", False),
    ],
)
def test_outputs_agree_up_to_rounding(actual, expected, should_match):
    assert comparison.do_outputs_match(actual, expected) == should_match


def test_output_diff_realigns_after_extra_line():
    results = comparison.list_differences("extra\na 1.0\nb 2.0", "a 1.0\nb 3.0")
    assert results == [("extra", None), ("b 2.0", "b 3.0")]


def test_compare_reports_resource_usage_and_differing_lines(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import jax\nprint('same', 0.5)\nprint(jax.jit.__module__.split('.')[0])")
    command = [sys.executable, "-m", "pullback", "compare", script]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1 and process.stdout.count(" MB\n") == 2
    assert process.stdout.endswith("rounding: 1.\n\n  jax       jax\n  pullback  pullback\n")
