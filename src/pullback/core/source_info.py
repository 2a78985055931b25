"""Finding the user's line, and the user's name for a value."""

import contextlib
import functools
import inspect
import linecache
import os
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

import optree

PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INTERNAL_PATH_PREFIXES = (
    PACKAGE_DIRECTORY,
    os.path.dirname(optree.__file__) + os.sep,
    contextlib.__file__,
    functools.__file__,
)
"""The path prefixes of pullback's files, and of the libraries that call back into pullback."""
_VARIADIC_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def is_package_path(path: str) -> bool:
    """Whether `path` is one of pullback's own files."""
    return path.startswith(PACKAGE_DIRECTORY)


def is_user_frame(frame: FrameType) -> bool:
    """Whether `frame` is outside pullback and the libraries that call back into it."""
    return not frame.f_code.co_filename.startswith(_INTERNAL_PATH_PREFIXES)


class Source(NamedTuple):
    """A location in user code. It is cheap to capture, and is formatted on demand."""

    code: CodeType
    offset: int

    @property
    def line(self) -> int:
        spans = self.code.co_lines()
        lines = (line for start, end, line in spans if start <= self.offset < end and line)
        return next(lines, self.code.co_firstlineno)

    def __str__(self) -> str:
        text = linecache.getline(self.code.co_filename, self.line).strip()
        location = f"{os.path.basename(self.code.co_filename)}:{self.line}, in {self.code.co_name}"
        return f"{location}:  {text}" if text else location


class BackwardSource(Source):
    """The location of an operation whose transpose is running in the backward pass."""

    __slots__ = ()


class _InheritedSource(threading.local):
    source: Source | None = None
    """The current node's location while a graph is interpreted. Derived nodes inherit it."""


inherited = _InheritedSource()


def iterate_user_frames() -> Iterator[FrameType]:
    """Yield the stack frames of user code, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_frame(frame):
            yield frame
        frame = frame.f_back


def get_current_source() -> Source | None:
    """Return the location in user code that caused the current operation."""
    if inherited.source is not None:
        return inherited.source
    # `is_user_frame` is inlined, since this runs for every traced primitive.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_INTERNAL_PATH_PREFIXES):
        frame = frame.f_back
    return frame and tuple.__new__(Source, (frame.f_code, frame.f_lasti))


def find_parameter_name(value: object) -> str | None:
    """Return the name of the API parameter that holds `value`, or a sequence containing it."""
    parameter_name, frame = None, sys._getframe(1)
    while not is_user_frame(frame) and frame.f_back:
        code = frame.f_code
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            local_value = frame.f_locals.get(name)
            # None is the default of most optional parameters, so it identifies none of them.
            if (local_value is value and value is not None) or (
                type(local_value) in (tuple, list) and any(x is value for x in local_value or ())
            ):
                parameter_name = name
        frame = frame.f_back
    return parameter_name


def get_api_arguments() -> dict[str, object]:
    """Return the arguments, by parameter name, of the innermost library call from user code."""
    frame = sys._getframe()
    while frame.f_back and not is_user_frame(frame.f_back):
        frame = frame.f_back
    code = frame.f_code
    count = (
        code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _VARIADIC_FLAGS).bit_count()
    )
    return {name: frame.f_locals.get(name) for name in code.co_varnames[:count]}


def find_variable_name(value: object) -> str | None:
    """Return the name of a variable bound to `value` in the 3 innermost user frames, or None."""
    for _, frame in zip(range(3), iterate_user_frames()):
        for name, local_value in list(frame.f_locals.items()):
            if local_value is value and name.isidentifier():
                return name
    return None
