"""The counterpart of `jax.experimental`."""

from pullback.core import lazy as _lazy
from pullback.transforms.callbacks import io_callback

__all__ = ["io_callback"]

__getattr__ = _lazy.make_submodule_getattr(__name__, ["checkify", "jet", "random", "sparse"])
