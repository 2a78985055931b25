"""Integration of sampled functions."""

from pullback.eager import trace_cache
from pullback.numpy.calculus import trapezoid

__all__ = ["trapezoid"]

trace_cache.cache_module_traces(__name__)
