"""Scalar expressions, which compute one element of an array from its indices.

Expressions are hash-consed, so a common subexpression is computed once. Build them with the
simplifying functions in `index_ops` and `scalar_ops`, not with these classes.
"""

import collections
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol, Self

import numpy as np

from pullback.core import dtypes
from pullback.core.dtypes import DType
from pullback.core.locks import intern_lock
from pullback.core.weak_table import WeakValueTable


class Expr:
    """An expression. Its fields are named by the `__match_args__` of its class."""

    __match_args__: tuple[str, ...] = ()
    dtype: DType
    operands: tuple["Expr", ...] = ()
    free_vars: frozenset["IterVar"] = frozenset()
    """The iteration variables that it depends on."""
    key: Hashable
    """Its key in the intern table."""

    @classmethod
    def make(cls, *fields: Hashable) -> Self:
        key: Any = cls, fields
        if (expr := _interned.get(key)) is None:
            expr = cls(*fields)
            expr.key = key
            with intern_lock:
                expr = _interned.setdefault(key, expr)
        return expr  # type: ignore[return-value]

    def _set_operands(self, operands: tuple["Expr", ...]) -> None:
        free_vars = self.free_vars
        for operand in operands:
            if not operand.free_vars <= free_vars:
                free_vars = free_vars | operand.free_vars if free_vars else operand.free_vars
        self.operands, self.free_vars = operands, free_vars


_interned: dict[Hashable, Expr] = {}
"""It holds strong references until `release_unused_exprs`, since weak ones are slower."""
_interned_iter_vars = WeakValueTable[Hashable, "IterVar"]()
_cache_clearers: list[Callable[[], None]] = []
_serials = itertools.count()
_get_serial = operator.attrgetter("serial")


def memoize_exprs[F: Callable[..., Any]](function: F) -> F:
    """Cache `function`, which takes or returns expressions, until `release_unused_exprs`."""
    cached = functools.cache(function)
    _cache_clearers.append(cached.cache_clear)
    return cached  # type: ignore[return-value]


def release_unused_exprs() -> None:
    """Free the expressions that only the intern table and the memo tables refer to."""
    with intern_lock:
        for clear_cache in _cache_clearers:
            clear_cache()
        references = list(map(weakref.ref, _interned.values()))
        survivors, copies = itertools.tee(filter(None, map(operator.call, references)))
        surviving_items = zip(map(operator.attrgetter("key"), survivors), copies)
        try:
            _interned.clear()
        finally:  # It runs no Python code, so an interrupt cannot lose a live expression.
            _interned.update(surviving_items)


class IndexTerm(Expr):
    """A non-decomposable integer term of an `AffineExpr`, with bounds [low, high]."""

    dtype = dtypes.int64
    low: int
    high: int
    serial: int
    """Orders the terms of an `AffineExpr`."""

    def __init__(self, low: int, high: int, *operands: Expr) -> None:
        self.low, self.high, self.serial = low, high, next(_serials)
        self._set_operands(operands)


class AffineExpr(Expr):
    """`offset` plus a linear combination of `IndexTerm`s, with bounds [low, high]."""

    __match_args__ = ("terms", "offset")
    dtype = dtypes.int64

    def __init__(self, terms: tuple[tuple[IndexTerm, int], ...], offset: int) -> None:
        low = high = offset
        for atom, k in terms:
            low += k * (atom.low if k > 0 else atom.high)
            high += k * (atom.high if k > 0 else atom.low)
        self.terms, self.offset, self.low, self.high = terms, offset, low, high
        self._set_operands(tuple([atom for atom, _ in terms]))

    @staticmethod
    def from_terms(terms: Iterable[tuple[IndexTerm, int]], offset: int = 0) -> "AffineExpr":
        factors: dict[IndexTerm, int] = {}
        for atom, factor in terms:
            if atom.low == atom.high:
                offset += factor * atom.low
            else:
                factors[atom] = factors.get(atom, 0) + factor
        atoms = sorted(factors, key=_get_serial) if len(factors) > 1 else factors
        return AffineExpr.make(tuple([(x, factors[x]) for x in atoms if factors[x]]), offset)

    def __add__(self, other: "AffineExpr | int") -> "AffineExpr":
        if isinstance(other, int):
            return AffineExpr.make(self.terms, self.offset + other) if other else self
        return AffineExpr.from_terms(self.terms + other.terms, self.offset + other.offset)

    __radd__ = __add__

    def __mul__(self, factor: int) -> "AffineExpr":
        if factor == 1:
            return self
        terms = tuple((atom, k * factor) for atom, k in self.terms) if factor else ()
        return AffineExpr.make(terms, self.offset * factor)

    def __sub__(self, other: "AffineExpr | int") -> "AffineExpr":
        return self + other * -1

    def __rsub__(self, other: int) -> "AffineExpr":
        return self * -1 + other

    def __repr__(self) -> str:
        parts = [repr(atom) if k == 1 else f"{k}*{atom!r}" for atom, k in self.terms]
        return " + ".join([*parts, str(self.offset)] if self.offset or not parts else parts)


type Indices = tuple[AffineExpr, ...]
"""The position of one element: an index for each axis."""


class IterVar(IndexTerm):
    """The variable of a loop over `range(extent)`. Inner loops have a greater `depth`."""

    __match_args__ = ("depth", "ordinal", "extent")

    def __init__(self, depth: int, ordinal: int, extent: int) -> None:
        super().__init__(0, extent - 1)
        self.depth, self.ordinal, self.extent = depth, ordinal, extent
        self.free_vars = frozenset([self])

    @classmethod
    def make(cls, *fields: Any) -> "IterVar":
        """Intern it weakly: `release_unused_exprs` cannot free an object that refers to itself."""
        return _interned_iter_vars.get(fields) or _interned_iter_vars.setdefault(
            fields, cls(*fields)
        )

    @property
    @memoize_exprs
    def index(self) -> AffineExpr:
        return AffineExpr.from_terms([(self, 1)])

    def __lt__(self, other: "IterVar") -> bool:
        return (self.depth, self.ordinal, self.extent) < (other.depth, other.ordinal, other.extent)

    def __repr__(self) -> str:
        return f"{'ijklmn'[self.depth % 6]}{self.ordinal}"


class FloorDiv(IndexTerm):
    """`index // divisor`, for a positive divisor."""

    __match_args__ = ("index", "divisor")

    def __init__(self, index: AffineExpr, divisor: int) -> None:
        super().__init__(index.low // divisor, index.high // divisor, index)
        self.index, self.divisor = index, divisor

    def __repr__(self) -> str:
        return f"(({self.index}) // {self.divisor})"


class FloorMod(IndexTerm):
    """`index % divisor`, for a positive divisor."""

    __match_args__ = ("index", "divisor")

    def __init__(self, index: AffineExpr, divisor: int) -> None:
        super().__init__(0, divisor - 1, index)
        self.index, self.divisor = index, divisor

    def __repr__(self) -> str:
        return f"(({self.index}) % {self.divisor})"


class Clamp(IndexTerm):
    """An integer `value` of any dtype, possibly loaded from an array, clamped to [low, high]."""

    __match_args__ = ("value", "low", "high")

    def __init__(self, value: Expr, low: int, high: int) -> None:
        super().__init__(low, high, value)
        self.value = value

    def __repr__(self) -> str:
        return f"clamp({self.value}, {self.low}, {self.high})"


class Constant(Expr):
    """A number. It is kept by its bits, so 0.0 and -0.0 differ and a NaN equals itself."""

    __match_args__ = ("bits", "dtype")

    def __init__(self, bits: bytes, dtype: DType) -> None:
        self.bits, self.dtype = bits, dtype
        self.value: Any = np.frombuffer(bits, dtype)[0]

    def __repr__(self) -> str:
        return str(self.value)


class Load(Expr):
    """The element of `array` at `indices`. An out-of-bounds load is safe; its value is
    arbitrary.
    """

    __match_args__ = ("array", "indices", "dtype")

    def __init__(self, array: Any, indices: Indices, dtype: DType) -> None:
        self.array, self.indices, self.dtype = array, indices, dtype
        self._set_operands(indices)

    def __repr__(self) -> str:
        return f"{self.array}[{', '.join(map(repr, self.indices))}]"


class Apply(Expr):
    """The operation called `op` on elements. `loops.arithmetic` gives each name its meaning."""

    __match_args__ = ("op", "args", "dtype")

    def __init__(self, op: str, args: tuple[Expr, ...], dtype: DType) -> None:
        self.op, self.args, self.dtype = op, args, dtype
        self._set_operands(args)

    def __repr__(self) -> str:
        """Name shared subexpressions, which would otherwise make the text exponentially long."""
        parts = [x for x in walk([self], lambda x: isinstance(x, Apply)) if isinstance(x, Apply)]
        uses = collections.Counter(arg for part in parts for arg in part.args)
        texts, shared = dict[Expr, str](), list[str]()
        for part in parts:
            texts[part] = f"{part.op}({', '.join(texts.get(x) or repr(x) for x in part.args)})"
            if uses[part] > 1:
                shared.append(f"t{len(shared)} = {texts[part]}")
                texts[part] = f"t{len(shared) - 1}"
        return f"({'; '.join(shared)}; {texts[self]})" if shared else texts[self]


class Reduction(Expr):
    """`body` combined by `op`, in any order, over all values of `iter_vars`."""

    __match_args__ = ("op", "iter_vars", "body")

    def __init__(self, op: str, iter_vars: tuple[IterVar, ...], body: Expr) -> None:
        self.op, self.iter_vars, self.body, self.dtype = op, iter_vars, body, body.dtype
        self.operands, self.free_vars = (body,), body.free_vars.difference(iter_vars)

    def __repr__(self) -> str:
        domain = ", ".join(f"{var} < {var.extent}" for var in self.iter_vars)
        return f"{self.op}({self.body} for {domain})"


class Operand(Protocol):
    """An operand of a `lower` rule. Indexing it returns the expression for that element."""

    shape: tuple[int, ...]
    dtype: DType

    def __getitem__(self, indices: Indices) -> Expr: ...


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Yield each distinct subexpression of `roots` in postorder, descending where `enter` holds."""
    return iter(list_subexprs(tuple(roots))) if enter is None else _traverse_exprs(roots, enter)


@memoize_exprs
def list_subexprs(roots: tuple[Expr, ...]) -> Sequence[Expr]:
    """Return each distinct subexpression of `roots` in postorder."""
    return tuple(_traverse_exprs(roots, None))


def _traverse_exprs(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None) -> Iterator[Expr]:
    seen: set[Expr] = set()
    path: list[tuple[Expr, Iterator[Expr]]] = []
    pending = iter(roots)
    while True:
        for expr in pending:
            if expr not in seen:
                seen.add(expr)
                if expr.operands and (enter is None or enter(expr)):
                    path.append((expr, pending))
                    pending = iter(expr.operands)
                    break
                yield expr
        else:
            if not path:
                return
            expr, pending = path.pop()
            yield expr
