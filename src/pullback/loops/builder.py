"""The builder for loop IR functions.

LLVM's middle end is too slow to run, so the builder does common subexpression elimination and
loop-invariant code motion on pure instructions as it emits them.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pullback.loops.ir import (
    BOOL,
    I64,
    POINTER,
    Block,
    For,
    Function,
    If,
    InfiniteLoop,
    Instruction,
    Module,
    Operand,
    Type,
    Value,
)

_COMPARISONS = {"eq", "ne", "lt", "le"}
_CONSTANT_FOLDERS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max,
    "eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le,
}  # fmt: skip
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "div": 1}


@dataclass(eq=False)
class _Scope:
    min_hoist_depth: int
    """The smallest depth to which an instruction may be hoisted: that of the innermost `if`."""
    block: Block = field(default_factory=list)
    cse_table: dict[Hashable, Value] = field(default_factory=dict)


class Variable:
    """A mutable value, which LLVM promotes to a register.

    Its lane count is padded to a power of two. LLVM would scalarize other loop-carried vectors.
    """

    def __init__(self, builder: "Builder", initial: Value) -> None:
        self.builder, self.type = builder, initial.type
        self.padded_type = self.type.with_lanes(1 << (self.type.lanes - 1).bit_length())
        self.stack_slot = builder.alloca(
            max(self.type.element_bytes, 1) * self.padded_type.lanes, self.padded_type
        )
        self.value = initial

    @property
    def value(self) -> Value:
        return self.builder.resize_vector(
            self.builder.load(self.stack_slot, self.padded_type), self.type.lanes
        )

    @value.setter
    def value(self, new: Value) -> None:
        self.builder.store(self.stack_slot, self.builder.resize_vector(new, self.padded_type.lanes))


class Builder:
    def __init__(self, parameters: Sequence[Type], returns: Type | None = None) -> None:
        self.value_ids = itertools.count()
        self._scopes = [_Scope(0)]
        self._constants: dict[Hashable, Value] = {}
        self.parameters = [Value(self, type, 0) for type in parameters]
        self.function = Function(self.parameters, returns, self._scopes[0].block)

    @property
    def current_scope(self) -> Hashable:
        """Identifies the block being emitted. A value is usable in the block that computed it."""
        return self._scopes[-1]

    def finish(self) -> None:
        """End emission. This breaks the reference cycles between the builder and its values."""
        del self._scopes, self._constants, self.parameters, self.function

    # Values

    def constant(self, number: Any, type: Type = I64) -> Value:
        """Return a constant. `number` is splat to every lane, unless it is a tuple with one per
        lane.
        """
        if type.kind == "f" and not isinstance(number, tuple):
            number = float(number)
        # `repr` distinguishes 0.0 from -0.0, which compare equal.
        key = type, number if number.__class__ is int else repr(number)
        if (value := self._constants.get(key)) is None:
            value = self._constants[key] = Value(self, type, 0, number)
        return value

    def as_value(self, x: Operand, type: Type = I64) -> Value:
        return x if isinstance(x, Value) else self.constant(x, type)

    def emit_pure(self, op: str, type: Type, args: Sequence[Value], detail: Any = None) -> Value:
        """Emit an instruction that has no side effect, cannot trap, and depends only on `args`."""
        depth, args = self._scopes[-1].min_hoist_depth, tuple(args)
        for x in args:
            if x.depth > depth:
                depth = x.depth
        scope, key = self._scopes[depth], (op, type, detail, args)
        result = scope.cse_table.get(key)
        if result is None:
            result = scope.cse_table[key] = Value(self, type, depth)
            scope.block.append(Instruction(op, result, args, detail))
        return result

    def emit_effectful(
        self, op: str, type: Type | None, args: Sequence[Value], detail: Any = None
    ) -> Any:
        """Emit an instruction that is neither hoisted nor deduplicated."""
        result = None if type is None else Value(self, type, len(self._scopes) - 1)
        self._scopes[-1].block.append(Instruction(op, result, tuple(args), detail))
        return result

    def broadcast_operands(self, *operands: Operand) -> list[Value]:
        """Return `operands` with one type: numbers become constants, and scalars are splat."""
        if len(operands) == 2 and isinstance(first := operands[0], Value):  # Most calls.
            if not isinstance(second := operands[1], Value):
                return [first, self.constant(second, first.type)]
            if first.type.lanes == second.type.lanes:
                return [first, second]
        widest, lanes = I64, 0
        for x in operands:
            if isinstance(x, Value) and x.type.lanes > lanes:
                widest, lanes = x.type, x.type.lanes
        assert lanes, "`operands` has no Value to take the type from"
        return [
            (x if x.type.lanes == lanes else self.splat(x, lanes))
            if isinstance(x, Value)
            else self.constant(x, widest)
            for x in operands
        ]

    def op(self, op: str, *operands: Operand) -> Value:
        """Emit the lane-wise instruction `op`. `llvm_emitter` lists the names."""
        args = self.broadcast_operands(*operands)
        type = args[0].type
        result = BOOL.with_lanes(type.lanes) if op in _COMPARISONS else type
        if type == I64 and len(args) == 2:  # Fold constants, which are common in addresses.
            a, b = args[0].constant, args[1].constant
            if a is not None and b is not None and op in _CONSTANT_FOLDERS:
                return self.constant((_CONSTANT_FOLDERS[op](a, b) + 2**63) % 2**64 - 2**63, result)
            if b is not None and _RIGHT_IDENTITY.get(op) == b:
                return args[0]
            if a == 0 and op in ("add", "mul", "div"):
                return args[op == "add"]
        return self.emit_pure(op, result, args)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """Emit `a * b + c`, rounded once if the target has an FMA instruction."""
        x, y, z = self.broadcast_operands(a, b, c)
        return (
            self.emit_pure("fma", x.type, [x, y, z])
            if x.type.kind == "f"
            else self.op("add", x * y, z)
        )

    def select(self, condition: Value, true: Operand, false: Operand) -> Value:
        branches = self.broadcast_operands(true, false)
        lanes = max(condition.type.lanes, branches[0].type.lanes)
        if isinstance(condition.constant, int):
            return self.splat(branches[not condition.constant], lanes)
        args = [self.splat(x, lanes) for x in (condition, *branches)]
        return self.emit_pure("select", args[1].type, args)

    def cast(self, x: Value, type: Type) -> Value:
        """Convert `x` to `type`. A float must be within the range of an integer `type`."""
        type = type.with_lanes(x.type.lanes)
        return x if x.type == type else self.emit_pure("cast", type, [x])

    def bitcast(self, x: Value, type: Type) -> Value:
        type = type.with_lanes(x.type.lanes)
        return x if x.type == type else self.emit_pure("bitcast", type, [x])

    # Vectors

    def splat(self, x: Value, lanes: int) -> Value:
        if x.type.lanes == lanes:
            return x
        assert x.type.lanes == 1, f"{x.type} cannot become {lanes} lanes"
        if x.constant is not None:
            return self.constant(x.constant, x.type.with_lanes(lanes))
        return self.emit_pure("splat", x.type.with_lanes(lanes), [x])

    def shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        """Select `lanes` from the concatenation of `a` and `b`. Lane -1 is undefined."""
        if len(lanes) == 1:
            source, lane = divmod(lanes[0], a.type.lanes)
            return self.extract_lane((a, b)[source], lane)
        return self.emit_pure("shuffle", a.type.with_lanes(len(lanes)), [a, b], tuple(lanes))

    def concatenate(self, vectors: Sequence[Value]) -> Value:
        """Concatenate `vectors`, which have equal widths."""
        lanes = len(vectors) * vectors[0].type.lanes
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
            vectors = [self.shuffle(x, y, range(min(2 * x.type.lanes, lanes))) for x, y in pairs]
        return vectors[0]

    def resize_vector(self, x: Value, lanes: int) -> Value:
        """Return `x` truncated to `lanes` lanes, or padded with undefined ones."""
        if x.type.lanes in (1, lanes):
            return self.splat(x, lanes)
        return self.shuffle(x, x, [n if n < x.type.lanes else -1 for n in range(lanes)])

    def extract_lane(self, x: Value, lane: int) -> Value:
        return x if x.type.lanes == 1 else self.emit_pure("lane", x.type.with_lanes(1), [x], lane)

    def permute(self, x: Value, lanes: Value) -> Value:
        """Shuffle `x` by the run-time indices `lanes`. LLVM matches this to a permute
        instruction.
        """
        indices = [self.extract_lane(lanes, i) for i in range(lanes.type.lanes)]
        return self.vector(
            [self.emit_pure("lane", x.type.with_lanes(1), [x, lane]) for lane in indices]
        )

    def pack_mask(self, mask: Value) -> Value:
        """Return an I64 whose bit `i` is lane `i` of `mask`."""
        return self.cast(self.emit_pure("bitcast", Type("u", mask.type.lanes), [mask]), I64)

    def any(self, mask: Value) -> Value:
        return self.pack_mask(mask).ne(0)

    def vector(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        return self.emit_pure("vector", scalars[0].type.with_lanes(len(scalars)), scalars)

    # Memory

    def alloca(self, size: int, type: Type | None = None) -> Value:
        """Allocate `size` bytes in the function's stack frame."""
        result = Value(self, POINTER, 0)
        self._scopes[0].block.append(Instruction("stack", result, (), (size, type)))
        return result

    def variable(self, initial: Operand, type: Type = I64) -> Variable:
        return Variable(self, self.as_value(initial, type))

    def symbol(self, name: str) -> Value:
        """Return the address of the function or global variable `name`."""
        return self.constant(name, POINTER)

    def offset(self, pointer: Value, byte_offset: Operand) -> Value:
        """Return `pointer` plus `byte_offset`, which may be a vector."""
        byte_offset = self.as_value(byte_offset)
        if byte_offset.constant == 0:
            return pointer
        return self.emit_pure(
            "offset", POINTER.with_lanes(byte_offset.type.lanes), [pointer, byte_offset]
        )

    def load(
        self,
        pointer: Value,
        type: Type,
        offset: int = 0,
        mask: Value | None = None,
        is_invariant: bool = False,
    ) -> Value:
        """Emit a load. Masked-off lanes are zero. `is_invariant` memory is constant during the
        call.
        """
        args = [pointer] if mask is None else [pointer, mask]
        return (self.emit_pure if is_invariant else self.emit_effectful)("load", type, args, offset)

    def store(self, pointer: Value, value: Value, offset: int = 0) -> None:
        self.emit_effectful("store", None, [pointer, value], offset)

    def prefetch(self, pointer: Value, offset: int = 0) -> None:
        self.emit_effectful("prefetch", None, [pointer], offset)

    def atomic(self, op: str, pointer: Value, operand: Operand = 0) -> Value:
        """Emit a sequentially consistent "load", "add" or "xchg" of an I64. Return the old
        value.
        """
        return self.emit_effectful("atomic", I64, [pointer, self.as_value(operand)], op)  # type: ignore[no-any-return]

    def call(self, function: str | Value, returns: Type | None, *args: Operand) -> Any:
        callee = self.symbol(function) if isinstance(function, str) else function
        return self.emit_effectful("call", returns, [callee, *map(self.as_value, args)])

    # Control flow

    @contextmanager
    def _enter_scope(self, allow_hoisting: bool) -> Iterator[Block]:
        self._scopes.append(
            _Scope(self._scopes[-1].min_hoist_depth if allow_hoisting else len(self._scopes))
        )
        yield self._scopes[-1].block
        self._scopes.pop()

    @contextmanager
    def loop(self, stop: Operand, start: Operand = 0, step: int = 1) -> Iterator[Value]:
        """Emit `for index in range(start, stop, step)`, and yield the index."""
        start, stop = self.as_value(start), self.as_value(stop)
        if (
            None not in (start.constant, stop.constant)
            and 0 < stop.constant - start.constant <= step
        ):
            yield start
            return
        index = Value(self, I64, len(self._scopes))
        with self._enter_scope(allow_hoisting=True) as body:
            yield index
        self._scopes[-1].block.append(For(index, start, stop, step, body))

    @contextmanager
    def infinite_loop(self) -> Iterator[None]:
        with self._enter_scope(allow_hoisting=True) as body:
            yield
        self._scopes[-1].block.append(InfiniteLoop(body))

    def break_if(self, condition: Value) -> None:
        """Break out of the innermost `infinite_loop` if `condition` holds."""
        with self.if_then(condition):
            self.emit_effectful("break", None, [])

    @contextmanager
    def if_then(self, condition: Value, is_unlikely: bool = False) -> Iterator[None]:
        with self._enter_scope(allow_hoisting=False) as then:
            yield
        self._scopes[-1].block.append(If(condition, then, [], is_unlikely))

    @contextmanager
    def or_else(self) -> Iterator[None]:
        """Emit the else branch of the preceding `if_then`."""
        last = self._scopes[-1].block[-1]
        assert isinstance(last, If)
        with self._enter_scope(allow_hoisting=False) as last.otherwise:
            yield

    def emit_return(self, result: Operand | None = None) -> None:
        """Return from the function."""
        returns = self.function.returns
        self.emit_effectful(
            "return",
            None,
            [] if result is None or not returns else [self.as_value(result, returns)],
        )


def define_function(
    module: Module,
    name: str,
    emit_body: Callable[..., None],
    parameters: Sequence[Type],
    returns: Type | None = None,
) -> None:
    """Add the function `name` to `module`, unless it is defined already.

    `emit_body` receives a builder, followed by a value for each of `parameters`.
    """
    if name not in module.functions:
        builder = Builder(parameters, returns)
        emit_body(builder, *builder.parameters)
        module.functions[name] = builder.function
