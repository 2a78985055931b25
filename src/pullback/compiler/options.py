"""The options of one compilation."""

from pullback.core.frozen import frozen
from pullback.loops.target import Target


@frozen
class CompileOptions:
    """All that a pass may depend on besides the program. It is part of every cache key."""

    target: Target
    thread_count: int = 1
    donated_inputs: tuple[int, ...] = ()
    """The indices of the inputs that a call deletes, and so may overwrite."""
