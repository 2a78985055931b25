"""Running error analysis: a graph's float64 value, and a bound on each element's float32 error.

The bound holds for the graph as written, with the terms of each sum in any order.
"""

import functools
import itertools
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

import pullback.numpy as jnp
from fuzz.reference import contract_arrays
from pullback.control.scan import Scan
from pullback.core.graph import Literal
from pullback.core.staging import Constant, trace_closed
from pullback.primitives.checks import Check
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import Convert, Elementwise, Select, accumulate
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.linalg.determinants import Determinant
from pullback.primitives.linalg.solvers import Solve, TriangularSolve
from pullback.primitives.reductions import Cumulative, Reduce
from pullback.primitives.shapes import Broadcast, Iota, Reshape, Transpose
from pullback.primitives.slices import Concatenate, Pad, Slice

EPSILON = float(np.finfo(np.float32).eps)
MAX_FLOAT = float(np.finfo(np.float32).max)
MIN_SUBNORMAL = float(np.finfo(np.float32).smallest_subnormal)
_EXACT_OPS = {"identity", "neg", "abs", "max", "min", "sign", "and", "or", "not"}
_COMPARISONS = {"eq", "ne", "lt", "le"}
_ROUNDING_EPSILONS = {"add": 1, "sub": 1, "mul": 1, "div": 1, "sqrt": 1, "square": 1}
_ELEMENTARY_EPSILONS = 4


@dataclass(frozen=True, eq=False)
class Enclosure:
    """Every valid float32 evaluation is within `error` of `value`.

    An infinite `error` means that the element is undetermined: it may be anything, even NaN. An
    infinite or NaN `value` with an `error` of 0 is the result of every valid evaluation.
    """

    value: np.ndarray
    error: np.ndarray
    nonnegative: bool = False
    """No valid evaluation has a negative element, even where `error` exceeds `value`."""
    max_partial_sum: np.ndarray | float = 0
    """If it is a sum, a bound on its partial sums in any order of the terms."""

    @staticmethod
    def from_exact(values):
        values = np.asarray(values)
        values = values.astype(np.float64) if values.dtype.kind == "f" else values
        return Enclosure(values, np.zeros(values.shape), not (values < 0).any())

    @functools.cached_property
    def is_exact(self):
        return not self.error.any()

    @functools.cached_property
    def magnitude(self):
        """`abs(value)`, or 0 where `value` is not finite."""
        return np.where(np.isfinite(self.value), abs(self.value), 0)

    def rearrange(self, function):
        return Enclosure(function(self.value), function(self.error), self.nonnegative)


def compute_sum_tolerance(term_count):
    """The error allowed in a sum of `term_count` terms, relative to the sum of their magnitudes.

    Rounding errors of random terms grow as `sqrt(term_count)`, and those of nearly equal terms
    linearly. The cap requires long sums to be accumulated in blocks.
    """
    return EPSILON * (2 + np.minimum(np.maximum(np.sqrt(term_count), term_count / 8), 512))


class BoundEvaluator:
    """Evaluates graphs on enclosures.

    An element that may overflow float32 is undetermined. With `overflow_to_infinity`, one that
    must overflow is infinite instead, which shows where a later operation makes it finite again.
    """

    def __init__(self, overflow_to_infinity=False):
        self.overflow_to_infinity = overflow_to_infinity

    def evaluate_graph(self, graph, args):
        variables = dict(zip(graph.inputs, args, strict=True))

        def read_atom(atom):
            if isinstance(atom, Literal) and atom not in variables:
                variables[atom] = Enclosure.from_exact(atom.array.values)
            return variables[atom]

        # Common subexpressions share an enclosure, so that a square is recognized by identity.
        evaluate_once = functools.cache(self._evaluate_primitive)
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                operands = map(read_atom, node.inputs)
                results = evaluate_once(node.primitive, tuple(node.in_types), *operands)
                variables.update(zip(node.outputs, results, strict=True))
        return list(map(read_atom, graph.outputs))

    def _evaluate_primitive(self, op, types, *args):
        match op:
            case Scan():
                return self._evaluate_scan(op, args)
            case Constant() | Iota():
                result = Enclosure.from_exact(op.impl())
            case Reshape() | Transpose() | Broadcast() | Slice() | Pad() | Concatenate():
                result = _move_elements(op, args, [])
            case Gather():
                result = _move_elements(op, args[:1], args[1:])
            case Scatter("set"):
                result = _move_elements(op, args[:2], args[2:])
            case Check():
                result = args[0]
            case Convert(dtype):
                result = _convert(args[0], dtype)
            case Select():
                result = _select(*args)
            case Elementwise() if op.numpy is not None:
                result = self._evaluate_elementwise(op, args)
            case Reduce("add") | Cumulative("add"):
                result = self._evaluate_sum(op.impl, args)
            case Scatter("add"):
                indices = [x.value for x in args[2:]]
                result = self._evaluate_sum(lambda *xs: op.impl(*xs, *indices), args[:2])
            case Reduce("max" | "min" | "and" | "or", axes):
                result = Enclosure(op.impl(args[0].value), args[0].error.max(axes))
            case Contract():
                result = self._evaluate_contraction(op, *args)
            case TriangularSolve():
                return self.evaluate_graph(_trace_substitution(op, types), args)
            case Solve():
                result = _solve_system(op, *args[:2])
            case Determinant():
                result = _compute_determinant(*args)
            case _:
                return self.evaluate_graph(_trace_expansion(op, types), args)
        return [result]

    def _evaluate_scan(self, op, args):
        (constants, carry, xs), ys = op.loop_body.split_operands(args), []
        order = -1 if op.reverse else 1
        for index in range(op.length)[::order]:
            rows = [x.rearrange(lambda values, index=index: values[index]) for x in xs]
            results = self.evaluate_graph(op.body, [*constants, *carry, *rows])
            carry = results[: op.carry_count]
            ys.append(results[op.carry_count :])
        stacked = [
            Enclosure(np.stack([y.value for y in rows]), np.stack([y.error for y in rows]))
            for rows in zip(*ys[::order])
        ]
        return [*carry, *stacked]

    def _limit_range(self, value, error, magnitude, nonnegative):
        """Account for overflow, where no partial result exceeds `magnitude + error`."""
        overflows = magnitude + error > MAX_FLOAT
        limited = np.where(overflows | np.isnan(error), np.inf, error)
        limited = np.where(np.isfinite(value) | np.isinf(limited), limited, 0)
        if self.overflow_to_infinity:
            certain = np.isfinite(value) & (abs(value) - error > MAX_FLOAT)
            certain &= magnitude - abs(value) < MAX_FLOAT  # Otherwise it may be inf - inf.
            value, limited = np.where(certain, value * np.inf, value), np.where(certain, 0, limited)
        return Enclosure(np.asarray(value), limited, nonnegative, magnitude)

    def _evaluate_elementwise(self, op, args):
        if op is accumulate:  # A sum of cotangents, whose terms may be reordered across nodes.
            total = self._evaluate_sum(np.add, args)
            magnitude = sum(np.maximum(x.magnitude, x.max_partial_sum) for x in args)
            return self._limit_range(total.value, total.error, magnitude, total.nonnegative)
        value = np.asarray(op.numpy(*[x.value for x in args]))
        input_error = np.broadcast_to(sum(x.error for x in args), value.shape)
        if op.name in _COMPARISONS:
            distance = abs(np.subtract(args[0].value, args[1].value, dtype=np.float64))
            ambiguous = (input_error > 0) & ~(distance > input_error)
            return Enclosure(value, np.where(ambiguous, np.inf, 0))
        if value.dtype.kind != "f":
            return Enclosure(value, input_error)

        # A function that is monotonic in each operand has its extremes at the interval endpoints.
        error = np.zeros(value.shape)
        for corner in itertools.product(*map(_get_endpoints, args)):
            extreme = op.numpy(*corner)
            unchanged = (extreme == value) | (np.isnan(extreme) & np.isnan(value))
            error = np.maximum(error, np.where(unchanged, 0, abs(extreme - value)))
        undetermined = np.isinf(input_error)
        if op.name == "div":  # The pole, where even the sign of an exact 0 is unspecified.
            undetermined = undetermined | (abs(args[1].value) <= args[1].error)
        magnitude = np.where(np.isfinite(value), abs(value), 0)
        if op.name not in _EXACT_OPS:
            tolerance = EPSILON * _ROUNDING_EPSILONS.get(op.name, _ELEMENTARY_EPSILONS)
            upper = magnitude + error
            error = error + tolerance * upper + np.where(upper > 0, MIN_SUBNORMAL, 0)
        error = np.where(undetermined, np.inf, error)
        return self._limit_range(value, error, magnitude, _is_nonnegative(op.name, args))

    def _evaluate_sum(self, add_terms, args):
        magnitude = add_terms(*[x.magnitude for x in args])
        error = add_terms(*[x.error for x in args])
        term_count = add_terms(*[np.ones(x.value.shape) for x in args])
        error = error + compute_sum_tolerance(term_count) * (magnitude + error)
        value = np.asarray(add_terms(*[x.value for x in args]))
        if value.dtype.kind != "f":
            return Enclosure(value, np.where(np.isfinite(error), 0, np.inf))
        return self._limit_range(value, error, magnitude, all(x.nonnegative for x in args))

    def _evaluate_contraction(self, op, lhs, rhs):
        contract = functools.partial(contract_arrays, op)
        magnitude = upper = contract(lhs.magnitude, rhs.magnitude)
        if not (lhs.is_exact and rhs.is_exact):
            upper = contract(lhs.magnitude + lhs.error, rhs.magnitude + rhs.error)
        term_count = op.mac_count / magnitude.size
        underflow = np.where(upper > 0, term_count * MIN_SUBNORMAL, 0)
        error = abs(upper - magnitude) + compute_sum_tolerance(term_count) * upper + underflow

        # An infinity times a factor of unknown sign may be either infinity, or NaN.
        for x, other, order in (lhs, rhs, 1), (rhs, lhs, -1):
            if np.isinf(x.value).any():
                unknown_sign = (other.error > 0) & (abs(other.value) <= other.error)
                count = contract(*[1.0 * np.isinf(x.value), 1.0 * unknown_sign][::order])
                error = np.where(count > 0, np.inf, error)
        value = contract(lhs.value, rhs.value)
        if op.window_constraints and np.isnan(value).any():
            # Padding is zero by structure, so its product with a non-finite tap is optional.
            ones = [np.where(np.isfinite(x.value), 1, np.inf) for x in (lhs, rhs)]
            error = np.where(np.isnan(contract(*ones)), np.inf, error)
        is_square = lhs is rhs and op.lhs == op.rhs
        nonnegative = is_square or (lhs.nonnegative and rhs.nonnegative)
        return self._limit_range(value, error, magnitude, nonnegative)


def _trace_expansion(op, types):
    def expand_primitive(*args):
        results = op.decompose(*args)
        if results is None:
            raise NotImplementedError(f"BoundEvaluator has no error bound for {op}")
        return op.wrap_results(results)

    return trace_closed(expand_primitive, types)


def _get_endpoints(x):
    if x.is_exact:
        return [x.value]
    lower = x.value - x.error
    return [np.maximum(lower, 0) if x.nonnegative else lower, x.value + x.error]


def _is_nonnegative(op_name, args):
    if op_name in ("abs", "square", "sqrt", "exp") or (op_name == "mul" and args[0] is args[1]):
        return True
    if op_name == "max":
        return any(x.nonnegative for x in args)
    preserves_sign = op_name in ("add", "mul", "div", "min", "tanh", "identity")
    return preserves_sign and all(x.nonnegative for x in args)


def _move_elements(op, operands, indices):
    assert all(x.is_exact for x in indices), f"{op.name} has inexact indices"
    indices = [x.value for x in indices]
    return Enclosure(
        op.impl(*[x.value for x in operands], *indices),
        op.impl(*[x.error for x in operands], *indices),
        all(x.nonnegative for x in operands),
    )


def _convert(x, dtype):
    assert dtype == np.float32 or x.is_exact, f"conversion of an inexact operand to {dtype}"
    return replace(x, value=x.value.astype(np.float64 if dtype.kind == "f" else dtype))


def _select(condition, true, false):
    error = np.where(condition.value, true.error, false.error) + condition.error
    value = np.where(condition.value, true.value, false.value)
    return Enclosure(value, error, true.nonnegative and false.nonnegative)


@functools.cache
def _trace_substitution(op, types):
    """The triangular solve `op` as substitution, in which a row depends on earlier rows alone."""

    def substitute_rows(b, a):
        a, is_lower = op.apply_transposition(a), op.is_lower != op.transposed
        if not is_lower:
            a, b = a[..., ::-1, ::-1], b[..., ::-1, :]
        rows = []
        for i in range(a.shape[-1]):
            row = b[..., i : i + 1, :]
            if rows:
                row = accumulate(row, -a[..., i : i + 1, :i] @ jnp.concatenate(rows, -2))
            rows.append(row if op.unit_diagonal else row / a[..., i : i + 1, i : i + 1])
        return [jnp.concatenate(rows if is_lower else rows[::-1], -2)]

    return trace_closed(substitute_rows, types)


def _analyze_elimination(a):
    """The inverse of `a`, the backward error of its elimination, and its pivots.

    The backward error is a multiple of `|L| |U|` (Higham, Accuracy and Stability of Numerical
    Algorithms, theorem 9.4). It is infinite for a matrix that is not finite, that may overflow, or
    whose condition number is too large for a first-order bound.
    """
    size, axes = a.value.shape[-1], (-2, -1)
    valid = (np.isfinite(a.value) & np.isfinite(a.error)).all(axes, keepdims=True)
    valid &= (np.linalg.slogdet(np.where(valid, a.value, 0)).sign != 0)[..., None, None]
    matrix = np.where(valid, a.value, np.eye(size))
    lower, upper = scipy.linalg.lu(matrix, permute_l=True)
    product = abs(lower) @ abs(upper)
    underflow = size * MIN_SUBNORMAL * (1 + abs(upper).sum(-2, keepdims=True))
    backward_error = a.error + 3 * compute_sum_tolerance(size) * product + underflow
    inverse = np.linalg.inv(matrix)
    amplification = np.where(valid, abs(inverse) @ backward_error, 0)
    valid &= np.einsum("...ii", amplification)[..., None, None] < 0.1
    valid &= product.max(axes, keepdims=True) < MAX_FLOAT
    return inverse, np.where(valid, backward_error, np.inf), np.einsum("...ii->...i", upper)


def _solve_system(op, b, a):
    transpose = (lambda x: x.mT) if op.transposed else np.asarray
    inverse, backward_error, _ = _analyze_elimination(a.rearrange(transpose))
    if op.transposed:  # Either `a` or its transpose may be factorized.
        backward_error = np.maximum(backward_error, _analyze_elimination(a)[1].mT)
    x, size = inverse @ b.value, a.value.shape[-1]
    float64_residual = abs(b.value - transpose(a.value) @ x)
    upper = abs(x) + MIN_SUBNORMAL / EPSILON
    residual = backward_error @ upper + b.error + size * MIN_SUBNORMAL + float64_residual
    error = 2 * abs(inverse) @ residual
    in_range = (upper + error < MAX_FLOAT) & (residual < EPSILON * MAX_FLOAT)
    return Enclosure(x, np.where(in_range.all(-2, keepdims=True), error, np.inf))


def _compute_determinant(a):
    inverse, backward_error, pivots = _analyze_elimination(a)
    value = np.linalg.det(a.value)
    error = 2 * abs(value) * (abs(inverse.mT) * backward_error).sum((-2, -1))
    # The pivots may be multiplied in any order.
    in_range = np.maximum(abs(pivots), 1).prod(-1) < MAX_FLOAT / 2
    in_range &= np.minimum(abs(pivots), 1).prod(-1) > MIN_SUBNORMAL / EPSILON
    return Enclosure(np.asarray(value), np.where(in_range & np.isfinite(error), error, np.inf))
