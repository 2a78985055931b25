"""The primitive with which a rewrite rule prevents fusion from inlining a value."""

from pullback.control.checkpoint import Barrier
from pullback.core.frozen import frozen


@frozen
class Materialize(Barrier):
    """An identity whose result is always stored in its own buffer."""
