"""Find the integers that user code may compare an array's size with, while it is traced."""

import contextlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from pullback.core.source_info import is_user_frame
from pullback.core.tracing import Tracer
from pullback.core.types import Shape

_lock = threading.RLock()


def _make_recording_operator(operation: Callable[[Any, Any], Any]) -> Any:
    def apply_operator(size: "_WatchedSize", other: Any) -> Any:
        if isinstance(other, int) and other != int(size):
            size.operands.add(int(other))
        return operation(int(size), other)

    return apply_operator


class _WatchedSize(int):
    """A size that records the integers that it is compared with, or reduced modulo."""

    operands: set[int]
    __hash__ = int.__hash__
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__, __mod__ = map(
        _make_recording_operator,
        [
            operator.eq,
            operator.ne,
            operator.lt,
            operator.le,
            operator.gt,
            operator.ge,
            operator.mod,
        ],
    )


def _list_visible_integers(frame: FrameType) -> list[int]:
    """Return the integers among the constants and variables of `frame`, and in tuples of them."""
    code = frame.f_code
    values: list[Any] = [
        *code.co_consts,
        *frame.f_locals.values(),
        *map(frame.f_globals.get, code.co_names),
    ]
    items = (
        x for value in values for x in (value if type(value) in (tuple, frozenset) else [value])
    )
    return [x for x in items if type(x) is int]


@contextlib.contextmanager
def watch_sizes(sizes: Sequence[int]) -> Iterator[list[set[int]]]:
    """Yield a set for each of `sizes`, which collects the integers that it may be compared with.

    `len` and arithmetic return plain integers, so a function that reads a size also contributes
    every integer that it can see.
    """
    watched = {size: _WatchedSize(size) for size in sizes}
    for size in watched.values():
        size.operands = set()

    def read_sizes(shape: Shape) -> Shape:
        if not is_user_frame(frame := sys._getframe(2)):
            return shape
        for size in watched.keys() & shape:
            watched[size].operands.update(set(_list_visible_integers(frame)) - {size})
        return tuple(watched.get(size, size) for size in shape)

    def get_length(x: Tracer) -> int:
        read_sizes(x.aval.shape[:1])
        return outer_length(x)  # type: ignore[no-any-return]

    # The members are replaced for one trace only, because they would slow every other.
    cls: Any = Tracer
    with _lock:
        outer_shape, outer_length = cls.shape, cls.__len__
        cls.shape, cls.__len__ = property(lambda x: read_sizes(x.aval.shape)), get_length
        try:
            yield [watched[size].operands for size in sizes]
        finally:
            cls.shape, cls.__len__ = outer_shape, outer_length
