"""Loop fission preserves results bit for bit."""

from unittest import mock

import numpy as np
import pytest
from fuzz import checks
from fuzz.compiler_configs import CompilerConfig

import pullback.numpy as jnp
from pullback import lax, nn
from pullback.core.array import as_array
from pullback.loops import fission

PROGRAMS = {
    "a chain": lambda x: [nn.gelu(jnp.tanh(x))],
    "results at every depth": lambda x: [
        x + 1,
        y := jnp.exp(x),
        jnp.where(x > 0, jnp.arctan(y), x),
    ],
    "a sum": lambda x: [jnp.tanh(jnp.exp(x)).sum(-1), jnp.log1p(jnp.exp(x)).max(0)],
    "a prefix scan": lambda x: [jnp.cumsum(jnp.tanh(jnp.exp(x)), 1)],
    "an epilogue": lambda x: [nn.gelu(x.T @ x)],
    "in place": lambda x: lax.fori_loop(0, 3, lambda _, y: [jnp.tanh(y[0] * y[1]), y[0]], [x, -x]),
}


@pytest.mark.parametrize("shape", [(3, 200), (17, 333)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_loop_fission_is_bit_exact(name, shape):
    x = as_array(np.random.default_rng(0).standard_normal(shape, np.float32))

    def compute_result_bytes(*tweaks):
        return [
            y.tobytes()
            for y in checks.run_compiled(PROGRAMS[name], [x], CompilerConfig(6, "", 2, tweaks))
        ]

    with mock.patch.object(fission, "_SEGMENT_CYCLES", 10**6):
        expected = compute_result_bytes()
    with mock.patch.object(
        fission, "_append_instruction", wraps=fission._append_instruction
    ) as spy:
        assert compute_result_bytes("fission") == expected
    assert spy.called
