"""Access from machine code to the fields of a `Concrete` and of its NumPy array."""

import contextlib
import ctypes
import sysconfig
from collections.abc import Iterator

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Concrete, make_scalar
from pullback.loops.builder import Builder
from pullback.loops.ir import BOOL, I32, POINTER, Value
from pullback.runtime.structs import WORD_BYTES

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
_CRITICAL_SECTION_BYTES = 2 * WORD_BYTES
CLASS_OFFSET = object.__basicsize__ - WORD_BYTES
"""An object's class is the last word of its header. The offsets below are of `PyArrayObject`."""
_DATA_OFFSET, _BASE_OFFSET, _FLAGS_OFFSET = (CLASS_OFFSET + WORD_BYTES * n for n in (1, 5, 7))
_OWNS_DATA_FLAG = 4


def check_ndarray_layout() -> None:
    """Assert that NumPy's arrays have their fields at the offsets that this module assumes."""
    owner = np.empty(2)
    view = owner[1:]
    assert ctypes.c_size_t.from_address(id(view) + _DATA_OFFSET).value == view.ctypes.data
    assert ctypes.c_size_t.from_address(id(view) + _BASE_OFFSET).value == id(owner)
    assert ctypes.c_int.from_address(id(owner) + _FLAGS_OFFSET).value == owner.flags.num


def find_slot_offset(name: str) -> int:
    """Return the byte offset of the attribute `name` in a `Concrete`."""
    sample = make_scalar(0, dtypes.int32)
    words = (ctypes.c_size_t * (Concrete.__basicsize__ // WORD_BYTES)).from_address(id(sample))
    return WORD_BYTES * list(words).index(id(getattr(sample, name)))


def load_data_pointer(b: Builder, ndarray: Value) -> Value:
    return b.load(ndarray, POINTER, _DATA_OFFSET)


@contextlib.contextmanager
def emit_critical_section(b: Builder, owner: Value) -> Iterator[None]:
    """Emit the block with the fields of the object `owner` locked, unless the GIL protects them."""
    if not IS_FREE_THREADED:
        yield
        return
    section = b.alloca(_CRITICAL_SECTION_BYTES)
    b.call("PyCriticalSection_Begin", None, section, owner)
    yield
    b.call("PyCriticalSection_End", None, section)


def exchange_reference(b: Builder, owner: Value, offset: int, new: Value) -> Value:
    """Emit the assignment of the object `new` to the field of `owner` at `offset`. The caller
    owns the reference to the previous object, which is returned.
    """
    old = b.load(owner, POINTER, offset)
    b.call("Py_IncRef", None, new)
    b.store(owner, new, offset)
    return old


def emit_is_exclusive(b: Builder, ndarray: Value) -> Value:
    """Emit a test of whether the caller's reference to `ndarray` is the only path to its memory.

    Every view and exported buffer holds a reference to the array that owns the memory. So each
    array up to that owner must have one reference, and the memory must not be another object's.
    """
    if IS_FREE_THREADED:  # Reference counts are split among threads.
        return b.constant(False, BOOL)
    null, array = b.constant(0, POINTER), b.variable(ndarray)
    is_exclusive = b.variable(b.constant(False, BOOL))
    with b.infinite_loop():
        b.break_if(b.load(array.value, I32).ne(1))
        base = b.load(array.value, POINTER, _BASE_OFFSET)
        is_exclusive.value = (b.load(array.value, I32, _FLAGS_OFFSET) & _OWNS_DATA_FLAG).ne(0)
        b.break_if(base.eq(null))
        base_class = b.load(base, POINTER, CLASS_OFFSET)
        is_exclusive.value = base_class.eq(b.symbol("pullback_block"))
        b.break_if(base_class.ne(b.symbol("pullback_ndarray")))
        array.value = base
    return is_exclusive.value
