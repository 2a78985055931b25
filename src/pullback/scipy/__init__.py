"""SciPy's functions, differentiable and compiled. Each submodule is imported on first use."""

from pullback.core import lazy as _lazy

__all__ = [
    "cluster", "fft", "integrate", "interpolate", "linalg", "ndimage", "optimize", "signal",
    "sparse", "spatial", "special", "stats",
]  # fmt: skip

__getattr__ = _lazy.make_submodule_getattr(__name__, __all__)


def __dir__() -> list[str]:
    return __all__
