"""The loop IR: typed scalars and vectors in structured control flow, emitted by `builder`."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from pullback.loops.builder import Builder


class Type(NamedTuple):
    """A boolean, a signed or unsigned integer, a float or a pointer; or a vector of them."""

    kind: Literal["b", "i", "u", "f", "p"]
    bits: int
    lanes: int = 1

    @functools.cache  # noqa: B019  There are few types.
    def with_lanes(self, lanes: int) -> "Type":
        return Type(self.kind, self.bits, lanes)

    @property
    def element_bytes(self) -> int:
        """The size of one lane."""
        return self.bits // 8

    def __repr__(self) -> str:
        return f"{self.kind}{self.bits}" + (f"x{self.lanes}" if self.lanes > 1 else "")


BOOL, POINTER = Type("b", 1), Type("p", 64)
I32, I64, F32, F64 = Type("i", 32), Type("i", 64), Type("f", 32), Type("f", 64)
F16 = Type("f", 16)
"""It supports only casts, on a target with `has_float16_conversion`."""
U8, U16, U32 = Type("u", 8), Type("u", 16), Type("u", 32)
type Operand = Value | int | float


def _make_operator(op: str, reflected: bool = False) -> Any:
    if reflected:
        return lambda x, other: x.builder.op(op, other, x)
    return lambda x, other: x.builder.op(op, x, other)


class Value:
    """The result of an instruction, a parameter or a constant. Its operators emit instructions.

    They have machine semantics: integer `/` and `%` round towards zero, and may trap.
    """

    __slots__ = ("builder", "constant", "depth", "number", "type")

    def __init__(self, builder: "Builder", type: Type, depth: int, constant: Any = None) -> None:
        self.builder, self.type, self.constant = builder, type, constant
        self.depth = depth
        """The nesting depth of the defining block."""
        self.number = next(builder.value_ids)

    __add__, __radd__ = _make_operator("add"), _make_operator("add", True)
    __sub__, __rsub__ = _make_operator("sub"), _make_operator("sub", True)
    __mul__, __rmul__ = _make_operator("mul"), _make_operator("mul", True)
    __truediv__, __rtruediv__ = _make_operator("div"), _make_operator("div", True)
    __mod__ = _make_operator("rem")
    __and__, __or__, __xor__ = _make_operator("and"), _make_operator("or"), _make_operator("xor")
    __lt__, __gt__ = _make_operator("lt"), _make_operator("lt", True)
    __le__, __ge__ = _make_operator("le"), _make_operator("le", True)
    __lshift__ = _make_operator("shl")

    def __rshift__(self, count: Operand) -> "Value":
        return self.builder.op("ashr" if self.type.kind == "i" else "lshr", self, count)

    def __neg__(self) -> "Value":
        return (
            self.builder.op("neg", self)
            if self.type.kind == "f"
            else self.builder.op("sub", 0, self)
        )

    def __abs__(self) -> "Value":
        return self.builder.op("abs", self)

    def __invert__(self) -> "Value":
        return self.builder.op("xor", self, -1)

    def eq(self, other: Operand) -> "Value":
        return self.builder.op("eq", self, other)

    def ne(self, other: Operand) -> "Value":
        return self.builder.op("ne", self, other)

    def __bool__(self) -> bool:
        raise TypeError("A loop IR Value has no truth value during code generation.")

    def __repr__(self) -> str:
        return f"%{self.number}" if self.constant is None else repr(self.constant)


@dataclass(slots=True)
class Instruction:
    op: str
    result: Value | None
    args: tuple[Value, ...]
    attribute: Any = None
    """The static attribute: a byte offset, a shuffle's lanes or a function's name."""


@dataclass(slots=True)
class For:
    induction_var: Value
    start: Value
    stop: Value
    step: int
    body: "Block"


@dataclass(slots=True)
class InfiniteLoop:
    """Repeats `body` until a "break" instruction."""

    body: "Block"


@dataclass(slots=True)
class If:
    condition: Value
    then: "Block"
    otherwise: "Block"
    is_unlikely: bool = False
    """Whether `then` rarely runs, so that its spills belong inside it."""


Block = list[Instruction | For | InfiniteLoop | If]


@dataclass
class Function:
    parameters: list[Value]
    returns: Type | None
    body: Block = field(default_factory=list)
    is_cold: bool = field(default=False, kw_only=True)
    """Whether to compile it faster, to slower code that computes the same values."""
    is_negligible: bool = field(default=False, kw_only=True)
    """Whether even its vectors need not stay in registers."""

    def __repr__(self) -> str:
        declared = ", ".join(f"{x}: {x.type}" for x in self.parameters)
        return "\n".join([f"function({declared}):", *_format_block(self.body, "  ")])


@dataclass
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    constants: dict[str, bytes] = field(default_factory=dict)
    """The read-only data that the module defines, by symbol."""

    def __repr__(self) -> str:
        return "\n\n".join(f"{name} = {function}" for name, function in self.functions.items())


def _format_block(block: Block, indent: str) -> Iterator[str]:
    format_nested = functools.partial(_format_block, indent=indent + "  ")
    for statement in block:
        match statement:
            case Instruction(op, result, args, detail):
                target = "" if result is None else f"{result}: {result.type} = "
                attribute = "" if detail is None else f"[{detail}]"
                yield f"{indent}{target}{op}{attribute}({', '.join(map(repr, args))})"
            case For(index, start, stop, step, body):
                yield f"{indent}for {index} in range({start}, {stop}, {step}):"
                yield from format_nested(body)
            case InfiniteLoop(body):
                yield f"{indent}forever:"
                yield from format_nested(body)
            case If(condition, then, otherwise):
                yield f"{indent}if {condition}:"
                yield from format_nested(then)
                if otherwise:
                    yield f"{indent}else:"
                    yield from format_nested(otherwise)
