"""NumPy's linear algebra, on batches of matrices. Where NumPy raises, results are not finite."""

from pullback.eager import trace_cache as _trace_cache
from pullback.numpy.linalg import decompositions, norms, products, systems
from pullback.numpy.linalg.decompositions import *
from pullback.numpy.linalg.norms import *
from pullback.numpy.linalg.products import *
from pullback.numpy.linalg.systems import *

__all__ = []
__all__ += decompositions.__all__
__all__ += norms.__all__
__all__ += products.__all__
__all__ += systems.__all__

_trace_cache.cache_module_traces(__name__)
