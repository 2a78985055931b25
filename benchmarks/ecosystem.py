"""Time the jobs in examples/ecosystem under JAX and under `pullback run`, and compare outputs.

python benchmarks/ecosystem.py [parts of names] [--record]

"Whole" is the script from a cold start. "Again" is the best time of its main step, repeated.
With --record, it also saves what JAX prints, for the tests.
"""

import os
import sys
import tempfile
from pathlib import Path

from pullback.compat.comparison import RUNNERS, do_outputs_match, run_on_engine

ROOT = Path(__file__).resolve().parents[1]
STEPS = {
    "einops_attention": "compiled(x)",
    "optax_regression": "adamw()",
    "blackjax_nuts": "sample(jax.random.key(0))",
    "flax_linen": "step(state, images, labels)",
    "flax_nnx": "step(model, optimizer, x, x[:, 0])",
    "equinox_mlp": "step(models, values[0])",
    "numpyro_regression": "mcmc.run(jax.random.key(0)), mcmc.get_samples()",
    "lineax_solves": "solve(0.5)",
    "optimistix_fit": "fitted(observed)",
    "diffrax_predators": "solve(rates)",
    "keras_conv1d": "model.fit(signals, labels, batch_size=16, verbose=0).history",
}
REPEAT_SCRIPT = """
import runpy, sys, time
names, times = runpy.run_path(sys.argv[1]), []
import jax
step = eval("lambda: (" + sys.argv[2] + ")", names)
while len(times) < 3 or sum(times[1:]) < 0.5:
    start = time.perf_counter()
    jax.block_until_ready(step())
    times.append(time.perf_counter() - start)
print(min(times))
"""


def main():
    name_filters = [name_filter for name_filter in sys.argv[1:] if name_filter != "--record"] or [
        ""
    ]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print("| Job | Whole: JAX | pullback | Ratio | Again: JAX | pullback | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in (
        name for name in STEPS if any(name_filter in name for name_filter in name_filters)
    ):
        script = str(ROOT / "examples" / "ecosystem" / f"{name}.py")
        # These run first, so that both engines have cached bytecode for the cold-start timing.
        repeats = [
            run_on_engine(["-c", REPEAT_SCRIPT, script, STEPS[name]], engine) for engine in RUNNERS
        ]
        jax_run, pullback_run = (run_on_engine([script], engine) for engine in RUNNERS)
        if "--record" in sys.argv and not jax_run.status:
            (ROOT / "tests" / "jax_outputs" / f"{name}.txt").write_text(jax_run.output)
        if (
            jax_run.status
            or pullback_run.status
            or not do_outputs_match(pullback_run.output, jax_run.output)
        ):
            sys.exit(
                f"{name}: JAX printed:\n{jax_run.output}pullback printed:\n{pullback_run.output}"
            )
        jax_ms, pullback_ms = (1e3 * float(result.output.split()[-1]) for result in repeats)
        print(
            f"| `{name}` | {jax_run.seconds:.1f} s | {pullback_run.seconds:.1f} s "
            f"| {jax_run.seconds / pullback_run.seconds:.1f}x | {jax_ms:.3g} ms | "
            f"{pullback_ms:.3g} ms "
            f"| {jax_ms / pullback_ms:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["PYTHONPYCACHEPREFIX"]:
        main()
