"""Extension points and lesser-known behavior that third-party libraries rely on."""

import dataclasses
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from processes import run_command

import pullback as pb
import pullback.numpy as jnp
from pullback.core.array import aval_handlers
from pullback.core.staging import trace_closed
from pullback.core.types import ArrayType
from pullback.primitives.linalg.lapack import Lapack
from pullback.primitives.linalg.spectral import SVD
from pullback.sharding import PartitionSpec
from pullback.transforms.vmappable import register_vmappable, unregister_vmappable


@pb.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    values: pb.Array
    scale: pb.Array
    shape = property(lambda self: self.values.shape)


@dataclasses.dataclass
class MappedAxis:
    index: int


@pytest.fixture
def shared_scale():
    """Register rules that map `Scaled.values` and share `Scaled.scale`."""
    get_axis = lambda spec: getattr(spec, "index", spec)
    register_vmappable(
        Scaled, MappedAxis, int,
        lambda recurse, get_index, x, spec: Scaled(recurse(x.values, get_axis(spec)), x.scale),
        lambda recurse, size, x, spec: Scaled(recurse(size, x.values, get_axis(spec)), x.scale),
        None,
    )  # fmt: skip
    yield
    unregister_vmappable(Scaled)


@pytest.mark.usefixtures("shared_scale")
def test_vmap_applies_registered_rules():
    values, scale = np.arange(6.0).reshape(2, 3), jnp.array([1.0, 10.0, 100.0])
    multiply = lambda x: {"product": Scaled(x.values * x.scale, x.scale), "sum": x.values.sum()}
    for mapped in (pb.vmap(multiply), pb.jit(pb.vmap(multiply))):
        result = mapped(Scaled(values, scale))
        assert_array_equal(result["product"].values, values * scale)
        assert_array_equal(result["product"].scale, scale)
        assert_array_equal(result["sum"], values.sum(1))
    get_product = lambda x: multiply(x)["product"]
    result = pb.vmap(get_product, MappedAxis(1), MappedAxis(-1), axis_size=2)(
        Scaled(values.T, scale)
    )
    assert_array_equal(result.values, (values * scale).T)
    nested = pb.vmap(pb.vmap(get_product))(Scaled(np.stack([values] * 4), scale))
    assert_array_equal(nested.values, np.stack([values * scale] * 4))


@pytest.mark.usefixtures("shared_scale")
def test_registered_rules_reject_inconsistent_axes():
    x = Scaled(jnp.ones((2, 3)), 1.0)
    with pytest.raises(ValueError, match="axes of size 5, but got axis 0"):
        pb.vmap(lambda x: x, MappedAxis(0), axis_size=5)(x)
    with pytest.raises(ValueError, match="out_axes None"):
        pb.vmap(lambda x: x, out_axes=None)(x)
    with pytest.raises(NotImplementedError, match="axis_size_type"):
        register_vmappable(Scaled, int, tuple, None, None, None)


def test_registered_aval_handler_gives_the_type(monkeypatch):
    monkeypatch.setitem(aval_handlers, MappedAxis, lambda x: ArrayType((x.index,), np.dtype("f4")))
    assert pb.typeof(MappedAxis(3)).shape == (3,)
    assert pb.eval_shape(lambda x: jnp.outer(x, x), MappedAxis(2)).shape == (2, 2)


def test_vectorize_returns_pytrees_that_have_a_shape():
    values, f = np.arange(6.0).reshape(2, 3), lambda x: Scaled(2 * x, x.sum())
    result = jnp.vectorize(f, signature="(n)->(n)")(values)
    assert_array_equal(result.values, 2 * values)
    assert_array_equal(result.scale, values.sum(1))
    with pytest.raises(ValueError, match="result 1 lacks the core dimensions"):
        jnp.vectorize(f, signature="(n)->(n,n)")(values)


def test_partition_spec_has_no_pending_reductions():
    spec = PartitionSpec("x")
    assert spec.reduced == spec.unreduced == frozenset()
    assert spec.update(partitions=(None, "y"), reduced=frozenset()) == PartitionSpec(None, "y")
    with pytest.raises(NotImplementedError, match="unreduced"):
        spec.update(unreduced={"y"})


def test_private_packages_reexport_modules():
    code = """
import jax, jaxlib.xla_client
from jax._src.lib import xla_client
assert xla_client is jaxlib.xla_client and xla_client.XlaRuntimeError is jax.errors.JaxRuntimeError
"""
    result = run_command([sys.executable, "-m", "pullback", "run", "-c", code])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("shape", "is_threaded"),
    [((5000, 60), False), ((60, 5000), False), ((600, 600), True), ((200_000, 60), True)],
)
def test_narrow_factorization_uses_one_blas_thread(shape, is_threaded):
    graph = trace_closed(SVD(True).expand_to_lapack, [ArrayType(shape, np.dtype("f4"))])
    calls = [node.primitive for node in graph.nodes if isinstance(node.primitive, Lapack)]
    assert [call.is_threaded for call in calls] == [is_threaded]
