"""What `jit(f).trace(x)`, `.lower()` and `.compile()` return."""

from pullback.transforms.aot import Compiled, CompilerOptions, Lowered, Traced
from pullback.transforms.jit import Jitted as Wrapped

__all__ = ["Compiled", "CompilerOptions", "Lowered", "Traced", "Wrapped"]
