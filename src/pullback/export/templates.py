"""JSON in which numbers are polynomials of the symbolic dimensions.

`fit_template` interpolates one from samples, and `instantiate` evaluates it for specific sizes.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction

from pullback.core.types import MAX_ARRAY_BYTES
from pullback.export.graph_codec import read_scalar
from pullback.export.schema import (
    Json,
    format_value,
    read_instance,
    read_integer,
    read_items,
    require,
)

type Sizes = tuple[int, ...]

MAX_DEGREE = 2
MAX_DIMENSIONS = 3


class TemplateMismatchError(Exception):
    """The samples differ in a way that no template represents."""


def instantiate(template: Json, sizes: Sizes) -> Json:
    """Return `template` with each size expression replaced by its value at `sizes`."""
    if type(template) is list:
        return [instantiate(x, sizes) for x in template]
    if type(template) is not dict:
        return template
    match list(template.items()):
        case [("polynomial", terms)]:
            return _evaluate_polynomial(terms, sizes)
        case [("reciprocal", terms)]:
            require(denominator := _evaluate_polynomial(terms, sizes), "a denominator is 0")
            return 1 / denominator
        case [("text", parts)]:
            return "".join(
                x if type(x) is str else str(_evaluate_polynomial(x, sizes))
                for x in read_instance(parts, list)
            )
    result = {key: instantiate(x, sizes) for key, x in template.items()}
    if type(template.get("value")) is dict:
        result["value"] = read_scalar(result).values.item()  # Round it, as tracing does.
    return result


def _evaluate_polynomial(terms: Json, sizes: Sizes) -> int:
    total = 0
    for term in read_instance(terms, list):
        coefficient, *powers = read_items(term, 1 + len(sizes))
        factors = (size ** read_integer(p, 0, MAX_DEGREE) for size, p in zip(sizes, powers))
        total += read_integer(coefficient, -MAX_ARRAY_BYTES) * math.prod(factors)
    return total


def format_polynomial(terms: Json, names: Sequence[str]) -> str:
    """Format a polynomial, as in "2*b*t + 1"."""
    products = []
    for coefficient, *powers in reversed(terms):
        factors = [name for name, power in zip(names, powers) for _ in range(power)]
        prefix = [] if coefficient == 1 and factors else [str(coefficient)]
        products.append("*".join(prefix + factors))
    return " + ".join(products).replace("+ -", "- ")


def list_grid_points(origin: Sizes, is_free: Sequence[bool]) -> list[Sizes]:
    """Return the sizes that `fit_template` needs samples at: three for each free dimension."""
    axes = [range(size, size + 1 + MAX_DEGREE * flag) for size, flag in zip(origin, is_free)]
    return list(itertools.product(*axes))


def fit_template(points: Sequence[Sizes], samples: Sequence[Json]) -> Json:
    """Return a template whose instance at each of the grid `points` is its sample."""
    first = samples[0]
    if all(x == first for x in samples[1:]):
        return first
    if all(type(x) is type(first) for x in samples):
        match first:
            case list() if all(len(x) == len(first) for x in samples):
                return [fit_template(points, items) for items in zip(*samples)]
            case {"value": float()} if all(x.keys() == first.keys() for x in samples):
                return _fit_float_literal(points, samples)
            case dict() if all(x.keys() == first.keys() for x in samples):
                return {
                    key: (_fit_text if key == "message" else fit_template)(
                        points, [x[key] for x in samples]
                    )
                    for key in first
                }
            case int() if type(first) is int and (terms := _interpolate(points, samples)):
                return {"polynomial": terms}
    raise _make_mismatch_error(samples)


def _make_mismatch_error(samples: Sequence[Json]) -> TemplateMismatchError:
    if all(type(x) is list for x in samples):
        return TemplateMismatchError("the number of operations, operands or axes varies")
    if all(type(x) is str and re.fullmatch("[0-9a-f]{32}", x) for x in samples):
        return TemplateMismatchError("a constant array varies")
    return TemplateMismatchError(f"a value varies as {', '.join(map(format_value, samples[:3]))}")


def _fit_text(points: Sequence[Sizes], samples: Sequence[str]) -> Json:
    if len(set(samples)) == 1:
        return samples[0]
    parts, splits = [], [re.split(r"(\d+)", text) for text in samples]
    if len(set(map(len, splits))) > 1:
        raise _make_mismatch_error(samples)
    for index, pieces in enumerate(zip(*splits)):
        if len(set(pieces)) == 1:
            parts.append(pieces[0])
        elif index % 2 and (terms := _interpolate(points, list(map(int, pieces)))):
            parts.append(terms)
        else:
            raise _make_mismatch_error(samples)
    return {"text": parts}


def _fit_float_literal(points: Sequence[Sizes], samples: Sequence[Json]) -> Json:
    """Fit a float that is a rounded polynomial, or its reciprocal, as in a mean."""
    values = [x["value"] for x in samples]
    forms = {"polynomial": values} | (
        {"reciprocal": [1 / x for x in values]} if all(values) else {}
    )
    for form, targets in forms.items():
        for terms in _list_candidate_polynomials(points, targets):
            template = samples[0] | {"value": {form: terms}}
            if all(instantiate(template, p) == x for p, x in zip(points, samples)):
                return template
    raise _make_mismatch_error(values)


def _list_candidate_polynomials(points: Sequence[Sizes], values: Sequence[float]) -> Iterator[Json]:
    """Yield the monomials first, since interpolation amplifies the rounding errors of `values`."""
    if not all(1 <= abs(x) <= MAX_ARRAY_BYTES for x in values):
        return
    for powers in itertools.product(range(MAX_DEGREE + 1), repeat=len(points[0])):
        if coefficient := round(values[0] / math.prod(map(pow, points[0], powers))):
            yield [[coefficient, *powers]]
    if terms := _interpolate(points, list(map(round, values))):
        yield terms


def _interpolate(points: Sequence[Sizes], values: Sequence[int]) -> Json | None:
    """Return the terms of the polynomial through `values`, if its coefficients are integers."""
    table = {point: Fraction(value) for point, value in zip(points, values)}
    for axis, start in enumerate(points[0]):
        # Replace each line of samples along `axis` with its coefficients, keyed by their powers.
        lines, table = table, {}
        for point in [x for x in lines if x[axis] == start]:
            keys = [(*point[:axis], start + i, *point[axis + 1 :]) for i in range(MAX_DEGREE + 1)]
            y0, y1, y2 = (lines.get(key, lines[point]) for key in keys)
            quadratic = (y0 - 2 * y1 + y2) / 2
            linear = y1 - y0 - quadratic * (2 * start + 1)
            constant = y0 - (linear + quadratic * start) * start
            for power, coefficient in enumerate([constant, linear, quadratic]):
                table[(*point[:axis], power, *point[axis + 1 :])] = coefficient
    if any(x.denominator != 1 or abs(x) > MAX_ARRAY_BYTES for x in table.values()):
        return None
    return [[int(x), *powers] for powers, x in sorted(table.items()) if x]
