"""The implementation of `import jax`.

`importer` and `startup` provide the import hook, driven by the tables in `module_map`. The other
modules adapt pullback's traces, graphs and types to the JAX internals that libraries use.
"""

import functools
import importlib

from pullback.compat import hooks

hooks.load_exporter = functools.cache(
    lambda: importlib.import_module("pullback.compat.primitives.export")
)
