"""The error for a layer or a loss that Keras has, and that `pullback.layers` leaves to it."""

import sys
from typing import NoReturn

from pullback.core.errors import make_error

_KERAS_MODULES = "losses", "metrics"
_FIX = (
    "pullback.layers is small, because Keras itself runs on pullback: `pip install keras`, set\n"
    "KERAS_BACKEND=jax, and start your script with `pullback run` or call pullback.install()."
)


def raise_missing_layer(name: str) -> NoReturn:
    if not name[:1].isupper() and name not in _KERAS_MODULES:
        raise AttributeError(f"module 'pullback.layers' has no attribute {name!r}")
    # `from pullback.layers import name` would discard the message of an `AttributeError`.
    is_import = sys._getframe(1).f_code.co_name == "_handle_fromlist"
    message = f"pullback has no {name}. If Keras has it, use Keras's."
    raise make_error(ImportError if is_import else AttributeError, message, fix=_FIX)
