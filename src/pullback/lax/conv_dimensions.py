"""Convolution dimension numbers, and diagnostics for mismatched channel counts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback.core.array import get_aval
from pullback.core.errors import get_display_name, make_error
from pullback.core.tuples import invert_permutation, take_items
from pullback.core.types import as_integers, format_shape
from pullback.lax.operands import describe_argument

__all__ = [
    "ConvDimensionNumbers", "ConvGeneralDilatedDimensionNumbers", "conv_dimension_numbers",
    "conv_general_permutations",
]  # fmt: skip


class ConvDimensionNumbers(NamedTuple):
    """The axis layout of a convolution. Each field ends with the spatial axes, in the same
    order.
    """

    lhs_spec: Sequence[int]
    """The input's batch, channel and spatial axes."""
    rhs_spec: Sequence[int]
    """The kernel's output channel, input channel and spatial axes."""
    out_spec: Sequence[int]
    """The result's batch, channel and spatial axes."""


ConvGeneralDilatedDimensionNumbers = ConvDimensionNumbers | Sequence[str] | None
_NONSPATIAL_LETTERS = "NC", "OI", "NC"


def conv_general_permutations(dimension_numbers: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    """The fields of `ConvDimensionNumbers` for layouts such as ("NHWC", "HWIO", "NHWC")."""
    spatial = [letter for letter in dimension_numbers[1] if letter not in "OI"]
    orders = [[*leading, *spatial] for leading in _NONSPATIAL_LETTERS]
    for layout, order in zip(dimension_numbers, orders):
        if sorted(layout) != sorted(set(order)) or len(layout) != len(order):
            raise make_error(
                TypeError,
                f"In the layouts {tuple(dimension_numbers)}, {layout!r} must have each of the "
                f"letters {', '.join(order)} once.",
                fix="Give the input's, the kernel's and the result's, as ('NHWC', 'HWIO', 'NHWC').",
            )
    return tuple(tuple(map(s.index, order)) for s, order in zip(dimension_numbers, orders))


def conv_dimension_numbers(
    lhs_shape: Sequence[int],
    rhs_shape: Sequence[int],
    dimension_numbers: ConvGeneralDilatedDimensionNumbers,
) -> ConvDimensionNumbers:
    """Three layout strings, or None for ("NCHW", "OIHW", "NCHW"), as `ConvDimensionNumbers`."""
    ndim, layouts = len(lhs_shape), dimension_numbers

    def describe_shapes() -> str:
        return f"an input {format_shape(lhs_shape)} and a kernel {format_shape(rhs_shape)}"

    if ndim != len(rhs_shape) or ndim < 2:
        raise make_error(
            ValueError,
            "A convolution needs operands of the same rank, at least 2, but got "
            f"{describe_shapes()}.",
            fix="The input needs a batch axis and a channel axis: x[None] makes a batch of one.",
        )
    if layouts is None:
        return ConvDimensionNumbers(*[tuple(range(ndim))] * 3)
    specs: Sequence[Sequence[int]]
    if isinstance(layouts, ConvDimensionNumbers):
        specs = [as_integers(spec) for spec in layouts]
    elif (
        len(layouts) == 3 and not isinstance(layouts, str) and all(type(s) is str for s in layouts)
    ):
        specs = conv_general_permutations(layouts)
    else:
        message = (
            f"dimension_numbers must be three strings or ConvDimensionNumbers, not {layouts!r}."
        )
        raise make_error(TypeError, message, fix="For example, ('NHWC', 'HWIO', 'NHWC').")
    if any(sorted(spec) != list(range(ndim)) for spec in specs):
        raise make_error(
            TypeError, f"The layouts {layouts} do not name the {ndim} axes of {describe_shapes()}."
        )
    return ConvDimensionNumbers(*specs)


def make_channels_last_layout(ndim: int) -> ConvDimensionNumbers:
    """Return the layouts ("NHWC", "HWIO", "NHWC"), generalized to rank `ndim`."""
    image = (0, ndim - 1, *range(1, ndim - 1))
    return ConvDimensionNumbers(image, (ndim - 1, ndim - 2, *range(ndim - 2)), image)


def _format_layouts(dim_numbers: ConvDimensionNumbers, user_layouts: Any = None) -> tuple[str, ...]:
    """Return `dim_numbers` as layout strings, or `user_layouts` if the user passed strings."""
    if user_layouts is not None and not isinstance(user_layouts, ConvDimensionNumbers):
        return tuple(user_layouts)
    spatial = [*"HWD", *map(str, range(3, len(dim_numbers.lhs_spec)))]
    return tuple(
        "".join(take_items([*leading, *spatial], invert_permutation(spec)))
        for leading, spec in zip(_NONSPATIAL_LETTERS, dim_numbers)
    )


def check_channels(
    lhs: Any,
    rhs: Any,
    dim_numbers: ConvDimensionNumbers,
    user_layouts: Any,
    groups: int,
    batch_groups: int,
) -> None:
    """Raise unless the channel and batch sizes of `lhs` and `rhs` agree with the group counts."""
    batch, channels = take_items(get_aval(lhs).shape, dim_numbers.lhs_spec[:2])
    out_channels, kernel_in_channels = take_items(get_aval(rhs).shape, dim_numbers.rhs_spec[:2])
    counts = f"feature_group_count={groups} and batch_group_count={batch_groups}"
    if min(groups, batch_groups) != 1:
        message = f"A convolution needs positive group counts, one of them 1, but got {counts}."
        fix = ""
    elif channels != kernel_in_channels * groups:
        in_groups = f" ({groups} groups of {kernel_in_channels})" if groups > 1 else ""
        message = (
            f"The convolution's input has {channels} channels, but "
            f"{get_display_name(rhs, 'the kernel')} "
            f"expects {kernel_in_channels * groups}{in_groups}."
        )
        fix = _suggest_channel_fix(lhs, rhs, dim_numbers, user_layouts, groups)
    elif out_channels % (groups * batch_groups):
        message = f"The kernel's {out_channels} output channels do not split evenly with {counts}."
        fix = f"Give it a multiple of {groups * batch_groups} output channels."
    elif batch % batch_groups:
        message = f"A batch of {batch} does not split evenly with {counts}."
        fix = f"Give the input a multiple of {batch_groups} examples."
    else:
        return
    layouts = _format_layouts(dim_numbers, user_layouts)
    raise make_error(
        ValueError,
        message,
        describe_argument(
            lhs, "the input", f"read as {layouts[0]}: batch {batch}, {channels} channels"
        ),
        describe_argument(
            rhs,
            "the kernel",
            f"read as {layouts[1]}: {kernel_in_channels} channels in, {out_channels} out",
        ),
        fix=fix,
    )


def _suggest_channel_fix(
    lhs: Any, rhs: Any, dim_numbers: ConvDimensionNumbers, user_layouts: Any, groups: int
) -> str:
    """Return a likely fix for a mismatch between the input channels of `lhs` and `rhs`."""
    input_shape, kernel_shape = get_aval(lhs).shape, get_aval(rhs).shape
    channels, (out_channels, kernel_in_channels) = (
        input_shape[dim_numbers.lhs_spec[1]],
        take_items(kernel_shape, dim_numbers.rhs_spec[:2]),
    )
    common_layouts = [
        conv_dimension_numbers(input_shape, kernel_shape, None),
        make_channels_last_layout(len(input_shape)),
    ]
    candidates = [  # Changes of one layout come before changes of both.
        *[
            dim_numbers._replace(lhs_spec=other.lhs_spec, out_spec=other.out_spec)
            for other in common_layouts
        ],
        *[dim_numbers._replace(rhs_spec=other.rhs_spec) for other in common_layouts],
        *common_layouts,
    ]
    for candidate in candidates:
        if input_shape[candidate.lhs_spec[1]] == kernel_shape[candidate.rhs_spec[1]] * groups:
            layouts, operand_index = (
                _format_layouts(candidate),
                int(candidate.lhs_spec == dim_numbers.lhs_spec),
            )
            operand_name = (
                get_display_name(rhs, "The kernel")
                if operand_index
                else get_display_name(lhs, "The input")
            )
            return (
                f"{operand_name} looks like {layouts[operand_index]}. If so, pass "
                f"dimension_numbers={layouts}."
            )
    suggestions = []
    if channels == out_channels:
        suggestions.append(
            "Was this convolution's output passed as its input? It has as many channels."
        )
    if (
        0 < kernel_in_channels < channels
        and channels % kernel_in_channels == 0
        and out_channels % (channels // kernel_in_channels) == 0
    ):
        suggestions.append(
            f"For groups of {kernel_in_channels}, pass "
            f"feature_group_count={channels // kernel_in_channels}."
        )
    return "\n".join(suggestions) or "The channels must be the kernel's I axis times the groups."
