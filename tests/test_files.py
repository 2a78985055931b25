"""Printing, saving and loading arrays."""

import pytest
from numpy.testing import assert_array_equal

import pullback.numpy as jnp


@pytest.mark.parametrize("dtype", ["float32", "int8", "bfloat16"])
def test_save_load_round_trip(dtype, tmp_path):
    x = jnp.arange(6, dtype=dtype).reshape(2, 3)
    jnp.save(tmp_path / "x.npy", x)
    loaded = jnp.load(tmp_path / "x.npy")
    assert loaded.aval is x.aval and (loaded == x).all()


def test_savez_load_round_trip(tmp_path):
    jnp.savez(tmp_path / "all.npz", weights=jnp.arange(3))
    with jnp.load(tmp_path / "all.npz") as archive:
        assert_array_equal(archive["weights"], [0, 1, 2])


def test_print_options_apply_to_arrays():
    third = jnp.ones(1) / 3
    with jnp.printoptions(precision=5):
        jnp.set_printoptions(precision=2)
        assert jnp.get_printoptions()["precision"] == 2
        assert str(third) == jnp.array_str(third) == "[0.33]"
        assert jnp.array_repr(third) == repr(third) == "Array([0.33], dtype=float32)"
