"""`Compiled.memory_analysis`, on programs whose memory follows from their shapes."""

import pullback.numpy as jnp
from pullback import jit

X = jnp.ones((256, 256))


def test_fused_program_needs_no_temporary_array():
    stats = jit(lambda x: jnp.sin(x * 2).sum(1)).lower(X).compile().memory_analysis()
    assert (stats.argument_size_in_bytes, stats.output_size_in_bytes) == (X.nbytes, 256 * 4)
    assert stats.alias_size_in_bytes == 0 and stats.temp_size_in_bytes < X.nbytes
    assert stats.generated_code_size_in_bytes > 0


def test_intermediate_and_donated_arrays_are_counted():
    square_twice = lambda x: (y := x @ x) @ y
    assert jit(square_twice).lower(X).compile().memory_analysis().temp_size_in_bytes >= X.nbytes
    update = jit(lambda x: x + 1, donate_argnums=0).lower(X).compile()
    assert update.memory_analysis().alias_size_in_bytes == X.nbytes
