"""Structured control flow, which compiles to native loops and branches and supports every
transform.
"""

from pullback.lax.control_flow.associative import associative_scan
from pullback.lax.control_flow.branches import cond, platform_dependent, switch
from pullback.lax.control_flow.loops import fori_loop, map, nd_loop, scan, while_loop

__all__ = [
    "associative_scan", "cond", "fori_loop", "map", "nd_loop", "platform_dependent", "scan",
    "switch", "while_loop",
]  # fmt: skip
