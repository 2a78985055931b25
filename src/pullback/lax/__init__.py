"""Low-level operations, which map closely to primitives and do not promote dtypes."""

import typing as _typing

from pullback.core import lazy as _lazy
from pullback.eager import trace_cache as _trace_cache
from pullback.lax import slicing as _slicing
from pullback.lax.bits import *
from pullback.lax.collectives import *
from pullback.lax.control_flow import *
from pullback.lax.conv_dimensions import *
from pullback.lax.convolution import *
from pullback.lax.creation import *
from pullback.lax.elementwise import *
from pullback.lax.fourier import *
from pullback.lax.hints import *
from pullback.lax.implicit import *
from pullback.lax.indexing import *
from pullback.lax.polynomials import *
from pullback.lax.precision import *
from pullback.lax.products import *
from pullback.lax.ragged import *
from pullback.lax.ragged_collectives import *
from pullback.lax.reductions import *
from pullback.lax.rng import *
from pullback.lax.shapes import *
from pullback.lax.slicing import *
from pullback.lax.sorting import *
from pullback.lax.special import *
from pullback.lax.window_geometry import *
from pullback.lax.windows import *

_trace_cache.cache_module_traces(__name__, indexing=_slicing.__all__)

if _typing.TYPE_CHECKING:
    from pullback.lax import linalg as linalg
else:
    __getattr__ = _lazy.make_submodule_getattr(__name__, ["linalg"])


def __dir__() -> list[str]:
    return sorted({*globals(), "linalg"})
