"""Special functions, as in `scipy.special`."""

from pullback.eager import trace_cache as _trace_cache
from pullback.nn import logsumexp
from pullback.scipy.special import classical, gammas, legendre, probability
from pullback.scipy.special.classical import *
from pullback.scipy.special.gammas import *
from pullback.scipy.special.legendre import *
from pullback.scipy.special.probability import *

__all__ = ["logsumexp"]
__all__ += classical.__all__
__all__ += gammas.__all__
__all__ += legendre.__all__
__all__ += probability.__all__

_trace_cache.cache_module_traces(__name__)
