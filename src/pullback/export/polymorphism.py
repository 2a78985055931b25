"""Export for symbolic dimensions, although every graph has static shapes.

The function is traced at a few sizes, and a template is interpolated from the graphs. It is then
compared with traces at small sizes, at a very large one, and around each integer that user code
may compare a size with. A size whose graph differs, such as 1, gets a case of its own.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence

from pullback.core.errors import make_error
from pullback.core.tuples import replace_item
from pullback.core.types import UnknownSize
from pullback.export import templates
from pullback.export.schema import FormatError, Json
from pullback.export.size_watching import watch_sizes
from pullback.export.templates import MAX_DEGREE, Sizes, TemplateMismatchError

type Sampler = Callable[[Sizes], Json]

_FIT_SIZES = 211, 223, 239
"""Where each dimension is interpolated. bfloat16 represents these sizes exactly."""
_LARGE_SIZES = [40320 * 8**k for k in range(5, -1, -1)]
"""Sizes with many divisors. The first that matches the template is its upper bound."""
_SMALL_SIZE_COUNT = 4
_MAX_SPECIALIZED_SIZES = 8

_watch_counter = itertools.count()


class _CaseFinder:
    def __init__(self, sample: Sampler, dimensions: Sequence[UnknownSize]) -> None:
        self.sample, self.dimensions = sample, dimensions
        self.origin = tuple(
            _clamp_size(size, x.minimum + _SMALL_SIZE_COUNT, x)
            for size, x in zip(_FIT_SIZES, dimensions)
        )
        self.cases: dict[tuple[int | None, ...], Json] = {}
        self.compared_sizes = self.find_compared_sizes()

    def find_compared_sizes(self) -> list[set[int]]:
        # A size that was traced before would hit the trace cache of an inner `jit`.
        offset = 300 + 7 * (next(_watch_counter) % 1000)
        sizes = tuple(
            _clamp_size(size + offset, x.minimum, x)
            for size, x in zip(self.origin, self.dimensions)
        )
        with watch_sizes(sizes) as operands:
            self.trace_at(sizes)
        # A comparison of two dimensions is tested where they are equal.
        origins = dict(zip(sizes, self.origin))
        return [{origins.get(x, x) for x in values} for values in operands]

    def format_sizes(self, sizes: Sizes) -> str:
        return ", ".join(f"{x.name} = {size}" for x, size in zip(self.dimensions, sizes))

    def trace_at(self, sizes: Sizes) -> Json:
        try:
            return self.sample(sizes)
        except Exception as error:
            error.add_note(
                f"export traced the function with {self.format_sizes(sizes)}. To exclude that "
                f'size, pass constraints such as "{self.dimensions[0].name} >= 8" to '
                "symbolic_shape."
            )
            raise

    def add_case(self, fixed: tuple[int | None, ...]) -> None:
        """Add the case in which each dimension has its `fixed` size, or any size if None."""
        if fixed in self.cases:
            return
        origin = tuple(x if size is None else size for size, x in zip(fixed, self.origin))
        points = templates.list_grid_points(origin, [size is None for size in fixed])
        try:
            template = templates.fit_template(points, list(map(self.trace_at, points)))
        except TemplateMismatchError as error:
            raise self.make_dependence_error(str(error)) from None
        ranges = []
        for axis, size in enumerate(fixed):
            if size is None:
                minimum = self.dimensions[axis].minimum
                maximum = self.find_upper_bound(template, origin, axis)
                ranges.append([minimum, maximum])
                for special_size in self.find_special_sizes(template, origin, axis, maximum):
                    self.add_case(replace_item(fixed, axis, special_size))
            else:
                ranges.append([size, size])
        self.cases[fixed] = {"ranges": ranges, **template}

    def find_special_sizes(
        self, template: Json, origin: Sizes, axis: int, maximum: int
    ) -> list[int]:
        """Return the few sizes along `axis` at which `template` differs from the trace."""
        dimension, special_sizes = self.dimensions[axis], list[int]()
        pending = {*range(dimension.minimum, dimension.minimum + _SMALL_SIZE_COUNT)}
        pending.update(size + step for size in self.compared_sizes[axis] for step in (-1, 0, 1))
        visited = set[int]()
        while pending := {x for x in pending - visited if dimension.minimum <= x <= maximum}:
            visited.add(size := min(pending))
            sizes = replace_item(origin, axis, size)
            if not _matches(template, sizes, self.trace_at(sizes)):
                special_sizes.append(size)
                pending.update([size - 1, size + 1, 2 * size])  # An interval, or a period.
            if len(special_sizes) > _MAX_SPECIALIZED_SIZES:
                reason = f"it differs between {self.format_sizes(origin)} and {dimension} in "
                raise self.make_dependence_error(f"{reason}{sorted(special_sizes)}")
        return special_sizes

    def find_upper_bound(self, template: Json, origin: Sizes, axis: int) -> int:
        dimension = self.dimensions[axis]
        candidates = [x for x in _LARGE_SIZES if x > origin[axis]] or [2 * origin[axis]]
        for size in [dimension.maximum] if dimension.maximum else candidates:
            sizes = replace_item(origin, axis, size)
            # Either exception means that an array or an index is too large at this size.
            with contextlib.suppress(ValueError, OverflowError):
                if _matches(template, sizes, self.sample(sizes)):
                    return size
        reason = f"it differs between {self.format_sizes(origin)} and {dimension} = {size}"
        raise self.make_dependence_error(reason)

    def make_dependence_error(self, reason: str) -> Exception:
        names = ", ".join(f"`{x.name}`" for x in self.dimensions)
        return make_error(
            ValueError,
            f"The function's graph is not a polynomial function of {names}: {reason}.",
            fix="Use a symbolic size only in shapes, in sums and products, or as an operand of an "
            "array operation.\nIf the graph changes at a threshold, pass constraints such as "
            f'"{self.dimensions[0].name} >= 100" to symbolic_shape.',
        )


def _clamp_size(size: int, minimum: int, dimension: UnknownSize) -> int:
    """Return the size nearest to `size` that leaves room for a grid within `dimension`."""
    size = max(size, minimum)
    return size if dimension.maximum is None else min(size, dimension.maximum - MAX_DEGREE)


def _matches(template: Json, sizes: Sizes, sample: Json) -> bool:
    try:
        return bool(templates.instantiate(template, sizes) == sample)
    except FormatError:  # A literal is outside the range of its dtype.
        return False


def find_cases(sample: Sampler, dimensions: Sequence[UnknownSize]) -> list[Json]:
    """Return templates of `sample` with their ranges of sizes. The general one is last."""
    if not dimensions:
        return [{"ranges": [], **sample(())}]
    if len(dimensions) > templates.MAX_DIMENSIONS:
        message = f"export takes at most 3 symbolic dimensions, but got {list(dimensions)}."
        raise make_error(NotImplementedError, message)
    for x in dimensions:
        if x.maximum is not None and x.maximum - x.minimum < MAX_DEGREE:
            message = f"The constraints leave `{x}` fewer than 3 sizes: {x.minimum} to {x.maximum}."
            raise make_error(ValueError, message, fix="Export the function for each size.")
    finder = _CaseFinder(sample, dimensions)
    finder.add_case((None,) * len(dimensions))
    return [finder.cases[x] for x in sorted(finder.cases, key=lambda fixed: fixed.count(None))]
