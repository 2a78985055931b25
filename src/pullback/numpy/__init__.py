"""NumPy's functions, for arrays that can be differentiated, mapped and compiled."""

import inspect as _inspect
import typing as _typing

from numpy import e as e
from numpy import euler_gamma as euler_gamma
from numpy import inf as inf
from numpy import iterable as iterable
from numpy import nan as nan
from numpy import newaxis as newaxis
from numpy import pi as pi

from pullback.core import lazy as _lazy
from pullback.core.array import Array as _Array
from pullback.eager import trace_cache as _trace_cache
from pullback.numpy import files as _files
from pullback.numpy.array_api import *
from pullback.numpy.calculus import *
from pullback.numpy.coordinates import *
from pullback.numpy.creation import *
from pullback.numpy.einsum_impl import *
from pullback.numpy.elementwise import *
from pullback.numpy.files import *
from pullback.numpy.filtering import *
from pullback.numpy.histograms import *
from pullback.numpy.insert_delete import *
from pullback.numpy.joining import *
from pullback.numpy.logic import *
from pullback.numpy.mapping import *
from pullback.numpy.matrices import *
from pullback.numpy.nans import *
from pullback.numpy.packing import *
from pullback.numpy.padding import *
from pullback.numpy.polynomials import *
from pullback.numpy.products import *
from pullback.numpy.ranges import *
from pullback.numpy.reductions import *
from pullback.numpy.representation import *
from pullback.numpy.scalar_types import *
from pullback.numpy.scalar_types import bool_ as bool  # noqa: F401
from pullback.numpy.sets import *
from pullback.numpy.shapes import *
from pullback.numpy.signals import *
from pullback.numpy.sorting import *
from pullback.numpy.statistics import *
from pullback.numpy.take_put import *
from pullback.numpy.ufuncs import *

# isort: split
from pullback.numpy import fft as fft

ndarray = _Array
# A cached trace would forward the argument of `array` or `copy` instead of copying it.
_trace_cache.cache_module_traces(__name__, impure=[*_files.__all__, "array", "asarray", "copy"])

if _typing.TYPE_CHECKING:  # A type checker reads the `__all__` of each module.
    from pullback.numpy import linalg as linalg
else:
    __getattr__ = _lazy.make_submodule_getattr(__name__, ["linalg"])
    __all__ = ["fft", "linalg"] + [
        name for name, value in globals().items() if name[0] != "_" and not _inspect.ismodule(value)
    ]


def __dir__() -> list[str]:
    return sorted({*globals(), "linalg"})
