"""Layers with Keras's arguments, weight layouts and defaults. Each is a pytree of variables."""

from pullback.layers import keras_names as _keras_names
from pullback.layers.convolution import *
from pullback.layers.dense import *
from pullback.layers.dropout import *
from pullback.layers.layer import *
from pullback.layers.normalization import *
from pullback.layers.pooling import *

__getattr__ = _keras_names.raise_missing_layer
