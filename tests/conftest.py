"""Settings for the whole suite: seeded property tests, and a quiet, single-device JAX as oracle."""

import gc
import os
import tempfile

from hypothesis import HealthCheck, settings

os.environ["PULLBACK_VERIFY"] = "1"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # Compiles faster.
_code_cache = tempfile.TemporaryDirectory(prefix="pullback-tests-")
os.environ["PULLBACK_CACHE_DIR"] = _code_cache.name
# The default threshold spends 7% of the run on scanning the collected tests and JAX's modules.
gc.set_threshold(100_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,  # Each new shape compiles.
    max_examples=int(os.environ.get("EXAMPLES", "30")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
