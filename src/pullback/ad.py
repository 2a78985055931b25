"""The markers that `with_refs`, a method of the function that `vjp` returns, takes and returns."""

from pullback.transforms.vjp_function import DidntWant, DontWant, GradRef, GradValue

__all__ = ["DidntWant", "DontWant", "GradRef", "GradValue"]
