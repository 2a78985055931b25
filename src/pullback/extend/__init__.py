"""User-defined primitives, with JAX's conventions."""

from pullback.extend import ad, batching, core, lowering

__all__ = ["ad", "batching", "core", "lowering"]
