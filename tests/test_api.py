"""Check the list of omitted names and the examples in docs/api.md."""

import doctest
import importlib
import re
from pathlib import Path
from types import ModuleType

API_DOC_PATH = Path(__file__).parents[1] / "docs" / "api.md"
ROOTS = ["numpy", "lax", "nn", "random", "scipy", "tree", "tree_util", "ops", "image"]
ROOTS += ["scipy.optimize", "scipy.spatial.transform"]  # JAX imports these only when asked.


def list_public_names(module_name):
    """Yield (module, name) for each public name under `jax.<module_name>`, except primitives."""
    module = importlib.import_module(f"jax.{module_name}")
    for name in dir(module):
        if name.startswith("_") or name.endswith("_p"):
            continue
        if not isinstance(value := getattr(module, name), ModuleType):
            yield module_name, name
        elif value.__name__ == f"jax.{module_name}.{name}":
            yield from list_public_names(f"{module_name}.{name}")


def test_api_doc_lists_exactly_omitted_names():
    names = {pair for root in ROOTS for pair in list_public_names(root)}
    missing = {
        f"{module_name}.{name}"
        for module_name, name in names
        if not hasattr(importlib.import_module(f"pullback.{module_name}"), name)
    }
    section = API_DOC_PATH.read_text().split("## Names that are left out")[1].split("\n#")[0]
    first_cells = " ".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE))
    assert set(re.findall("`(.*?)`", first_cells)) == missing
    assert f"{len(names) - len(missing):,} of the {len(names):,}" in section
    assert len(missing) <= 0.08 * len(names)


def test_api_doc_examples_pass():
    failed, attempted = doctest.testfile(str(API_DOC_PATH), module_relative=False)
    assert attempted and not failed
