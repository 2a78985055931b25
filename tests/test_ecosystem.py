"""Unmodified JAX libraries (the extra `ecosystem`) produce the same output as on JAX.

These jobs take minutes on JAX, so its output is recorded in `jax_outputs/`. After changing a job
or a library's version, run `python benchmarks/ecosystem.py <job name> --record`.
"""

from importlib.util import find_spec
from pathlib import Path

import pytest

from pullback.compat.comparison import do_outputs_match, run_on_engine

TESTS = Path(__file__).parent
JOBS = sorted((TESTS.parent / "examples" / "ecosystem").glob("*.py"))
WITHOUT_JAXLIB = """
import runpy, sys
runpy.run_path(sys.argv[1], run_name="__main__")
assert "jaxlib" not in sys.modules
"""


@pytest.mark.parametrize("job", JOBS, ids=lambda path: path.stem)
def test_job_output_matches_recorded_jax_output(job):
    if not find_spec(library := job.stem.partition("_")[0]):
        pytest.skip(f"{library} is not installed")
    actual = run_on_engine(["-c", WITHOUT_JAXLIB, str(job)], "pullback")
    expected = (TESTS / "jax_outputs" / f"{job.stem}.txt").read_text()
    assert actual.status == 0
    assert do_outputs_match(actual.output, expected), (
        f"JAX printed:\n{expected}pullback printed:\n{actual.output}"
    )


INTERNAL_API_SCRIPTS = {
    "flax": """
import flax.linen as nn
from flax import errors, nnx
x, key, rnn = jnp.ones((2, 3, 4)), jax.random.key(0), nn.RNN(nn.GRUCell(2))
lazy = rnn.lazy_init(key, jax.ShapeDtypeStruct(x.shape, x.dtype))
assert jax.tree.all(jax.tree.map(jnp.array_equal, lazy, rnn.init(key, x)))
layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
with pytest.raises(errors.TraceContextError):
    jax.jit(layer.bias.set_value)(jnp.ones(2))
""",
    "orbax": """
import tempfile, orbax.checkpoint as ocp, treescope
from flax import nnx
from flax.training import checkpoints
make_state = lambda seed: nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(seed)))
with tempfile.TemporaryDirectory() as directory, ocp.CheckpointManager(directory) as manager:
    manager.save(0, args=ocp.args.StandardSave(make_state(0)))
    manager.wait_until_finished()
    restored = manager.restore(0, args=ocp.args.StandardRestore(make_state(1)))
assert jax.tree.all(jax.tree.map(jnp.array_equal, restored, make_state(0)))
assert "float32(2, 3)" in treescope.render_to_text(restored)
""",
    "scipy": """
import os
os.environ["SCIPY_ARRAY_API"] = "1"
from scipy import special
gradient = jax.jit(jax.grad(special.logsumexp))(jnp.log(jnp.array([1.0, 3.0])))
assert jnp.allclose(gradient, jnp.array([0.25, 0.75]))
""",
    "numpyro": """
from numpyro.ops.provenance import eval_provenance
found = eval_provenance(jax.jit(lambda x, y, z: (x + y, z * 2)), x=1, y=2, z=3)
assert found == ({"x", "y"}, {"z"})
""",
    "diffrax": """
import diffrax as dx, equinox as eqx
def decay(rate):
    term, controller = dx.ODETerm(lambda t, y, _: -rate * y), dx.PIDController(1e-5, 1e-7)
    options = {"stepsize_controller": controller, "max_steps": 64}
    return dx.diffeqsolve(term, dx.Dopri5(), 0, 1, 0.1, 1.0, **options).ys[0]
both, rates = eqx.filter_jit(jax.vmap(jax.value_and_grad(decay))), jnp.array([0.5, 4.0])
assert jnp.allclose(both(rates)[1], -jnp.exp(-rates), rtol=1e-3)
with pytest.raises(eqx.EquinoxRuntimeError, match="maximum number of solver steps"):
    both(jnp.array([0.5, 4000.0]))
""",
}


@pytest.mark.parametrize("library", INTERNAL_API_SCRIPTS)
def test_library_features_that_use_jax_internals(library):
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")
    code = "import jax, jax.numpy as jnp, pytest" + INTERNAL_API_SCRIPTS[library]
    assert run_on_engine(["-c", code], "pullback").status == 0
