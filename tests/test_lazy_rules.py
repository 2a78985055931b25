"""Rewrite rules that are imported when their primitive is first compiled."""

import importlib
import subprocess
import sys

import pytest

from pullback.backends.cpu.pipeline import CpuPipeline

LAZY_MODULES = CpuPipeline().early_rules.lazy_modules


@pytest.mark.parametrize("module", sorted(set(LAZY_MODULES.values())))
def test_every_lazy_rule_is_reachable_from_one_registered_class(module):
    for subject in importlib.import_module(module).rules.table:
        classes = (subject if isinstance(subject, type) else type(subject)).__mro__
        modules = [LAZY_MODULES[x.__name__] for x in classes if x.__name__ in LAZY_MODULES]
        assert modules == [module], subject


def test_only_the_rules_of_compiled_primitives_are_imported(monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", "")
    script = f"""
import sys
import pullback, pullback.numpy as jnp
pullback.jit(jnp.fft.fft)(jnp.ones(4))
print(*sys.modules.keys() & {set(LAZY_MODULES.values())})
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["pullback.backends.cpu.rewrites.fft"]
