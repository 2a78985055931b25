"""Keys of generators other than Threefry, compared with JAX."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import random
from pullback.random.generators import define_prng_impl

MAYBE_JIT = pytest.mark.parametrize("maybe_jit", [lambda f: f, pb.jit], ids=["eager", "jit"])


def derive_and_sample(random, key):
    keys = random.split(random.fold_in(key, 5), (2, 3))
    bits = [random.bits(keys[1, 2], (7,), dtype) for dtype in ("uint8", "uint16", "uint32")]
    return random.key_data(keys), random.uniform(keys[0, 1], (5,)), *bits


@MAYBE_JIT
@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_rbg_matches_jax(maybe_jit, impl):
    jax = pytest.importorskip("jax")
    expected = jax.jit(lambda key: derive_and_sample(jax.random, key))(jax.random.key(3, impl=impl))
    sample = maybe_jit(lambda key: derive_and_sample(random, key))
    with pb.default_prng_impl(impl):
        from_raw_key = sample(random.PRNGKey(3))
    for actual in sample(random.key(3, impl=impl)), from_raw_key:
        for a, e in zip(actual, expected, strict=True):
            assert_array_equal(a, e)


@MAYBE_JIT
def test_wide_keys_move_like_any_array(maybe_jit):
    data = np.random.default_rng(0).integers(0, 2**32, (40, 4), np.uint32)
    data[1], data[2, :3] = 2**32 - 1, data[3, :3]
    keys, order = random.wrap_key_data(data, impl="rbg"), np.arange(40) * 7 % 40
    captured = keys[1]

    def move(keys):
        rolled = pb.lax.scan(lambda previous, key: (key, previous), captured, keys)[1]
        selected = jnp.where(order < 9, keys.at[0].set(keys[5]), captured)
        return keys[order], rolled, selected, keys == keys[3]

    *moved, is_equal = maybe_jit(move)(keys)
    selected = np.where(order[:, None] < 9, np.r_[data[5:6], data[1:]], data[1])
    for actual, expected in zip(moved, [data[order], np.r_[data[1:2], data[:-1]], selected]):
        assert_array_equal(random.key_data(actual), expected)
    assert is_equal.tolist() == [i == 3 for i in range(40)]
    assert random.key_impl(pickle.loads(pickle.dumps(keys))) == "rbg"


def test_vmap_of_rbg_keys_matches_a_loop():
    keys = random.split(random.key(0, impl="rbg"), 3)
    assert_array_equal(pb.jit(pb.vmap(random.bits))(keys), [random.bits(key) for key in keys])


@MAYBE_JIT
def test_user_defined_generator(maybe_jit):
    count = lambda shape: jnp.arange(int(np.prod(shape)), dtype=jnp.uint32).reshape(shape)
    impl = define_prng_impl(
        key_shape=(3,),
        seed=lambda seed: jnp.full(3, seed, jnp.uint32),
        split=lambda key, shape: key + count((*shape, 3)),
        random_bits=lambda key, bit_width, shape: key.sum() + count(shape),
        fold_in=lambda key, word: key * word,
        tag="counter",
    )
    key = random.key(2, impl=impl)
    sample = maybe_jit(lambda key: random.bits(random.split(random.fold_in(key, 5))[1], (2,)))
    assert sample(key).tolist() == [42, 43]
    assert str(key.dtype) == "key<counter>" and random.key_impl(key) is impl
