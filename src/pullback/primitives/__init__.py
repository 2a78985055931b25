"""The first-order primitives. Each module defines one family, with all of its rules."""

from typing import TYPE_CHECKING

from pullback.core import lazy
from pullback.primitives import operators as operators  # The rules use Array's operators.

if TYPE_CHECKING:
    from pullback.primitives import special as special
else:
    __getattr__ = lazy.make_submodule_getattr(__name__, ["special"])
