"""SciPy's linear algebra. Hints such as `overwrite_*` and `check_finite` are ignored."""

from pullback.eager import trace_cache as _trace_cache
from pullback.scipy.linalg import decompositions, functions, special_matrices, systems
from pullback.scipy.linalg.decompositions import *
from pullback.scipy.linalg.functions import *
from pullback.scipy.linalg.special_matrices import *
from pullback.scipy.linalg.systems import *

__all__ = []
__all__ += decompositions.__all__
__all__ += functions.__all__
__all__ += special_matrices.__all__
__all__ += systems.__all__

_trace_cache.cache_module_traces(__name__)
