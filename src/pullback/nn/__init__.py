"""Neural network functions: activations, normalization, attention, convolution and pooling."""

from pullback.eager import trace_cache as _trace_cache
from pullback.nn import initializers as initializers
from pullback.nn.activations import *
from pullback.nn.attention import *
from pullback.nn.block_scaling import *
from pullback.nn.convolution import *
from pullback.nn.normalization import *
from pullback.nn.pooling import *
from pullback.numpy import tanh as tanh

_trace_cache.cache_module_traces(__name__)
