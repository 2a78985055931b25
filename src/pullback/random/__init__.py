"""Random numbers, as pure functions of a key. The same key gives the same numbers as in JAX.

The exception is 16-bit floats, which are drawn in float32 and rounded once.
"""

from pullback.eager import trace_cache as _trace_cache
from pullback.random.choices import *
from pullback.random.continuous import *
from pullback.random.discrete import *
from pullback.random.gammas import *
from pullback.random.keys import *

_trace_cache.cache_module_traces(__name__)
