"""Makes `import jax` get pullback in the children of `pullback run`.

Their PYTHONPATH starts with this directory, so Python runs this file as it starts. A child may be
any Python and may never import jax, so pullback is not imported until it does.
"""

import importlib
import os
import sys


class _LazyJaxFinder:
    """Installs the real import hook when jax is first looked for."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "jax":
            return None
        from importlib.util import find_spec

        if find_spec("pullback") is None:  # A Python of another environment keeps its own JAX.
            return None
        from pullback.compat.importer import IMPORTER, install

        install()
        return IMPORTER.find_spec(name)


sys.meta_path.insert(0, _LazyJaxFinder())  # type: ignore[arg-type]

# Run the sitecustomize that this one shadows. If there is none, Python ignores the error.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
del sys.modules[__name__]
importlib.import_module(__name__)
