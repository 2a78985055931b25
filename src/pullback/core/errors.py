"""The common error format, and the exception types that JAX programs catch.

An error gives the message, the user's source line, the values involved, and the fix::

    vmap(loss) needs mapped axes of one size, but got 32 and 10.
      train.py:41, in step:  losses = vmap(loss)(images, weights)
      `images`   f32[32,784]  mapped over axis 0, of size 32
      `weights`  f32[10,784]  mapped over axis 0, of size 10
    If every example shares `weights`, write in_axes=(0, None).
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest

from pullback.core.source_info import BackwardSource, Source, find_variable_name, get_current_source

ErrorDetail = Sequence[object]
_MAX_DETAILS = 12
_SOURCE_NOTE = "This was raised on behalf of an operation that was traced earlier:"


class JAXTypeError(TypeError):
    """A value of the wrong kind reached a transformed function."""


class JAXIndexError(IndexError):
    """An index that a transformed function cannot use."""


class ConcretizationTypeError(JAXTypeError):
    """Python needed the value of an array that is only being traced."""


class TracerBoolConversionError(ConcretizationTypeError):
    """A traced array was used as the condition of `if`, `while`, `and` or `or`."""


class TracerIntegerConversionError(ConcretizationTypeError):
    """A traced array was used as a Python integer."""


class TracerArrayConversionError(JAXTypeError):
    """A traced array was handed to NumPy."""


class NonConcreteBooleanIndexError(JAXIndexError):
    """A traced boolean mask was used as an index, so the result's shape is unknown."""


class UnexpectedTracerError(JAXTypeError):
    """A traced array was used after the transform that made it had returned."""


class TypePromotionError(ValueError):
    """Two dtypes have no common dtype under the settings in force."""


class JaxRuntimeError(RuntimeError):
    """Compiled code, or a callback from it, failed."""


class TransformNote(str):
    """A cell of an error detail that explains what one transform does to a value."""

    transform: str
    """The `description` of that transform's trace."""


def make_error[E: Exception](
    error_type: type[E],
    message: str,
    *details: ErrorDetail,
    fix: str = "",
    source: Source | None = None,
) -> E:
    """Return an `error_type` with `message`, the user's line, a line per detail, and `fix`."""
    lines = [message]
    if source := source or get_current_source():
        lines.append(f"  {format_source(source)}")
    cells = [[str(cell) for cell in row] for row in details[:_MAX_DETAILS]]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    if len(details) > _MAX_DETAILS:
        lines.append(f"  ... and {len(details) - _MAX_DETAILS} more")
    exception = error_type("\n".join([*lines, fix] if fix else lines))
    notes = [cell for row in details[:_MAX_DETAILS] for cell in row if type(cell) is TransformNote]
    vars(exception)["noted_transforms"] = {note.transform for note in notes}
    return exception


def is_formatted_error(exception: BaseException) -> bool:
    """Whether `make_error` created `exception`."""
    return "noted_transforms" in vars(exception)


def has_transform_note(exception: BaseException, transform: str) -> bool:
    """Whether the message of `exception` has a `TransformNote` about `transform`."""
    return transform in vars(exception).get("noted_transforms", ())


def format_source(source: Source) -> str:
    return f"in the backward pass of {source}" if type(source) is BackwardSource else str(source)


def append_error_note(exception: BaseException, note: str) -> None:
    """Append `note` to a message from `make_error`. Use `add_note` for other exceptions."""
    if is_formatted_error(exception):
        exception.args = (f"{exception.args[0]}\n{note}",)
    elif note not in getattr(exception, "__notes__", ()):
        exception.add_note(note)


def attach_source(exception: Exception, source: Source) -> None:
    """Note the line of the operation that raised `exception`, unless it names one already."""
    notes = getattr(exception, "__notes__", ())
    if not is_formatted_error(exception) and not any(
        note.startswith(_SOURCE_NOTE) for note in notes
    ):
        exception.add_note(f"{_SOURCE_NOTE}\n  {format_source(source)}")


@contextmanager
def wrap_argument_errors(function_name: str) -> Iterator[None]:
    """Reformat a TypeError or ValueError from NumPy or SciPy as an error of `function_name`."""
    try:
        yield
    except (TypeError, ValueError) as cause:
        if is_formatted_error(cause):
            raise
        error_type = TypeError if isinstance(cause, TypeError) else ValueError
        raise make_error(error_type, f"{function_name} cannot use its arguments: {cause}") from None


def get_display_name(value: object, fallback: str) -> str:
    """Return the user's variable name for `value` in backticks, or else `fallback`."""
    name = find_variable_name(value)
    return f"`{name}`" if name else fallback


def describe_operand(value: object, fallback: str, *notes: object) -> ErrorDetail:
    """Return a detail for `make_error`: the name of `value`, its type, and `notes`."""
    return get_display_name(value, fallback), getattr(value, "aval", type(value).__name__), *notes
