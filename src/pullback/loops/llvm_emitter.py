"""Emit the loop IR as LLVM IR text. Only this module and `ptx` know that syntax.

Text is about 25 times faster to build than `llvmlite.ir` objects. No fast-math flag is ever set.
"""

import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pullback.loops.ir import (
    I32,
    I64,
    Block,
    For,
    Function,
    If,
    InfiniteLoop,
    Instruction,
    Module,
    Type,
    Value,
)
from pullback.loops.target import Target

# The instruction for each operation, on signed integers, unsigned ones and floats.
_BINARY = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "mul": ("mul", "mul", "fmul"),
    "div": ("sdiv", "udiv", "fdiv"),
    "rem": ("srem", "urem", "frem"),
    "eq": ("icmp eq", "icmp eq", "fcmp oeq"),
    "ne": ("icmp ne", "icmp ne", "fcmp une"),
    "lt": ("icmp slt", "icmp ult", "fcmp olt"),
    "le": ("icmp sle", "icmp ule", "fcmp ole"),
} | {op: (op, op, "") for op in ("and", "or", "xor", "shl", "lshr", "ashr")}
_INTRINSICS = {
    "min": ("smin", "umin", ""),
    "max": ("smax", "umax", ""),
    "abs": ("abs", "", "fabs"),
    "popcount": ("ctpop", "ctpop", ""),
    "clz": ("ctlz", "ctlz", ""),
    "fma": ("", "", "fmuladd"),
    "exact_fma": ("", "", "fma"),
} | {op: ("", "", op) for op in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")}
_UNLIKELY_METADATA = ', !prof !{!"branch_weights", i32 1, i32 2000}'
_MASK_OPS = "and", "or"
_COLUMN_BY_KIND = {"i": 0, "u": 1, "b": 1, "p": 1, "f": 2}


@functools.cache
def format_type(type: Type | None) -> str:
    if type is None:
        return "void"
    floating = {16: "half", 32: "float"}.get(type.bits, "double")
    scalar = {"p": "ptr", "f": floating}.get(type.kind, f"i{type.bits}")
    return scalar if type.lanes == 1 else f"<{type.lanes} x {scalar}>"


@functools.cache
def _get_intrinsic_suffix(type: Type) -> str:
    scalar = f"{'f' if type.kind == 'f' else 'i'}{type.bits}"
    return scalar if type.lanes == 1 else f"v{type.lanes}{scalar}"


def _format_literal(number: float, type: Type) -> str:
    if type.kind != "f":
        half = 1 << type.bits - 1
        return str((int(number) + half) % (2 * half) - half)
    if type.bits == 32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex()


def _get_cast_opcode(source: Type, destination: Type) -> str:
    signed = source.kind == "i"
    if "p" in (source.kind, destination.kind):
        return "ptrtoint" if source.kind == "p" else "inttoptr"
    if source.kind == destination.kind == "f":
        return "fpext" if source.bits < destination.bits else "fptrunc"
    if source.kind == "f":
        return "fptosi" if destination.kind == "i" else "fptoui"
    if destination.kind == "f":
        return "sitofp" if signed else "uitofp"
    if source.bits >= destination.bits:
        return "trunc" if source.bits > destination.bits else "bitcast"
    return "sext" if signed else "zext"


class Definition(NamedTuple):
    """The text of a function or a constant, with a declaration of each symbol that it uses."""

    name: str
    text: str
    declarations: dict[str, str]
    line_count: int = 1
    is_optimized: bool = False

    def rename(self, name: str) -> "Definition":
        return self._replace(name=name, text=self.text.replace(f"@{self.name}", f"@{name}", 1))


def emit_definition(
    name: str, function: Function, target: Target, exported: bool = True
) -> Definition:
    emitter = FunctionEmitter(target, {})
    lines = emitter.emit_function(name, function, exported)
    is_optimized = emitter.is_optimized and not function.is_negligible
    return Definition(name, "\n".join(lines), emitter.declarations, len(lines), is_optimized)


def _define_constant(name: str, data: bytes) -> Definition:
    escaped = "\\" + data.hex("\\") if data else ""
    text = f'@{name} = private constant [{len(data)} x i8] c"{escaped}", align 64'
    return Definition(name, text, {})


def format_module(definitions: Sequence[Definition], target: Target) -> str:
    """Return the text of a module that has `definitions`, and declares their other symbols."""
    imports: dict[str, str] = {}
    for definition in definitions:
        imports |= definition.declarations
    for definition in definitions:
        imports.pop(definition.name, None)
    bits = 8 * target.vector_bytes
    widths = " ".join(f'"{name}-vector-width"="{bits}"' for name in ("min-legal", "prefer"))
    return "\n".join([
        f'target triple = "{target.triple}"', *(x.text for x in definitions), *imports.values(),
        f"attributes #0 = {{ nounwind {widths} }}",
    ])  # fmt: skip


def emit_llvm_text(module: Module, target: Target) -> str:
    functions = [
        emit_definition(name, function, target, name in module.exported)
        for name, function in module.functions.items()
    ]
    constants = itertools.starmap(_define_constant, module.constants.items())
    return format_module([*functions, *constants], target)


def _find_outer_addresses(loop: For) -> Iterator[Value]:
    """Yield the addresses that `loop` computes for an inner loop, to hide them from LLVM.

    It would sink their parts into the inner loop, where each would occupy a register.
    """
    for statement in loop.body if any(isinstance(x, For) for x in loop.body) else ():
        match statement:
            case Instruction("offset", Value() as address, [_, Value(constant=None)]):
                yield address


def _find_strided_offsets(loop: For) -> dict[Value, int]:
    """Return the byte offsets in an innermost `loop` that are multiples of its induction variable,
    each with its factor.
    """
    factors, offsets = {loop.induction_var: 1}, {}
    for statement in loop.body:
        if type(statement) is For:
            return {}
        if type(statement) is Instruction and (result := statement.result) is not None:
            if statement.op == "mul":
                x, y = statement.args
                if x in factors and y.constant is not None:
                    factors[result] = factors[x] * y.constant
            elif statement.op == "offset" and statement.args[1] in factors:
                offsets[statement.args[1]] = factors[statement.args[1]]
    return offsets


class FunctionEmitter:
    """Emits one function as LLVM text."""

    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.target, self.declarations = target, declarations
        self.lines: list[str] = []
        self.allocas: list[str] = []
        self.fresh_names = map("t{}".format, itertools.count())
        self.label, self.is_optimized = "start", True
        self.exit_labels: list[str] = []
        self.opaque: set[Value] = set()
        self.value_texts: dict[Value, str] = {}
        self.counter_values: set[Value] = set()
        """The values that a loop counter replaces."""
        self.definitions: dict[Value | None, Instruction] = {}

    def emit_function(self, name: str, function: Function, exported: bool) -> list[str]:
        self.emit_block(function.body)
        linkage = "" if exported else "internal "
        parameters = self.format_typed_values(*function.parameters)
        # `optnone` skips a pass that normalizes the immediates of vector blends, and a later x86
        # pass then aborts on them.
        self.is_optimized = not function.is_cold or "<" in "".join(self.lines)
        attributes = "#0" if self.is_optimized else "noinline optnone #0"
        head = (
            f"define {linkage}{format_type(function.returns)} @{name}({parameters}) {attributes} {{"
        )
        return [
            head,
            "start:",
            *self.allocas,
            *self.lines,
            "unreachable" if function.returns else "ret void",
            "}",
        ]

    def format_value(self, x: Value) -> str:
        if (text := self.value_texts.get(x)) is None:
            text = self.value_texts[x] = (
                f"%v{x.number}" if x.constant is None else self.format_constant(x.constant, x.type)
            )
        return text

    def format_constant(self, number: Any, type: Type) -> str:
        if isinstance(number, str):
            self.declarations.setdefault(number, f"@{number} = external global i8")
            return f"@{number}"
        if type.kind == "p":
            return "null"
        lane = format_type(type.with_lanes(1))
        if isinstance(number, tuple):
            return f"<{', '.join(f'{lane} {_format_literal(n, type)}' for n in number)}>"
        return (
            _format_literal(number, type)
            if type.lanes == 1
            else f"splat ({lane} {_format_literal(number, type)})"
        )

    def format_typed_values(self, *values: Value) -> str:
        if len(values) == 1:
            return f"{format_type(values[0].type)} {self.format_value(values[0])}"
        return ", ".join([f"{format_type(x.type)} {self.format_value(x)}" for x in values])

    def emit_temporary(self, text: str) -> str:
        name = "%" + next(self.fresh_names)
        self.lines.append(f"{name} = {text}")
        return name

    def start_block(self, terminator: str, label: str) -> None:
        """End the current basic block with `terminator`, and start the block `label`."""
        self.lines += [terminator, f"{label}:"]
        self.label = label

    def emit_block(self, block: Block) -> None:
        for statement in block:
            if type(statement) is Instruction:  # Faster than a class pattern.
                self.definitions[result := statement.result] = statement
                if result is None:
                    if text := self.emit_instruction(statement):
                        self.lines.append(text)
                elif result not in self.counter_values:
                    self.value_texts[result] = name = f"%v{result.number}"
                    if text := self.emit_instruction(statement):
                        if result in self.opaque:
                            text = f"freeze {format_type(result.type)} {self.emit_temporary(text)}"
                        self.lines.append(f"{name} = {text}")
                continue
            match statement:
                case For():
                    self.emit_for_loop(statement)
                case InfiniteLoop(body):
                    header, exit_label = next(self.fresh_names), next(self.fresh_names)
                    self.start_block(f"br label %{header}", header)
                    self.exit_labels.append(exit_label)
                    self.emit_block(body)
                    self.start_block(f"br label %{header}", self.exit_labels.pop())
                case If(condition, then, otherwise, is_unlikely):
                    then_label, else_label, exit_label = itertools.islice(self.fresh_names, 3)
                    self.start_block(
                        f"br {self.format_typed_values(condition)}, label %{then_label}, label "
                        f"%{else_label if otherwise else exit_label}"
                        + _UNLIKELY_METADATA
                        * is_unlikely,
                        then_label,
                    )
                    self.emit_block(then)
                    if otherwise:
                        self.start_block(f"br label %{exit_label}", else_label)
                        self.emit_block(otherwise)
                    self.start_block(f"br label %{exit_label}", exit_label)

    def emit_for_loop(self, loop: For) -> None:
        """Emit `loop`, with a counter for each multiple of its induction variable.

        On x86 that replaces LLVM's loop strength reduction, which takes a sixth of all compile time
        to find the same counters. A `freeze` in each recurrence hides it from that pass.
        """
        header, exit_label = next(self.fresh_names), next(self.fresh_names)
        is_x86, index = self.target.is_x86, self.format_value(loop.induction_var)
        factors = _find_strided_offsets(loop) if is_x86 else {}
        counters = {1: index} | {k: f"{index}x{k}" for k in factors.values() if k != 1}
        self.counter_values.update(factors)
        self.value_texts |= {offset: counters[k] for offset, k in factors.items()}
        # If the exit test uses an offset, the induction variable is often dead.
        exit_factor = min((k for k in factors.values() if k > 0), default=1)
        starts = {k: self.emit_multiple(loop.start, k) for k in counters}
        stop = self.emit_multiple(loop.stop, exit_factor)
        preheader, (first, end) = self.label, (loop.start.constant, loop.stop.constant)
        if first is not None and end is not None and first < end:
            self.start_block(f"br label %{header}", header)
        else:
            should_enter = self.emit_temporary(
                f"icmp slt i64 {starts[1]}, {self.format_value(loop.stop)}"
            )
            self.start_block(f"br i1 {should_enter}, label %{header}, label %{exit_label}", header)
        phi_position = len(self.lines)
        self.lines += [f"{x} = phi i64 [{starts[k]}, %{preheader}], " for k, x in counters.items()]
        if is_x86:
            self.opaque.update(_find_outer_addresses(loop))
        self.emit_block(loop.body)
        for position, (factor, counter) in enumerate(counters.items(), phi_position):
            self.lines[position] += f"[{counter}n, %{self.label}]"
            increment = f"add nsw i64 {counter}, {factor * loop.step}"
            if is_x86:
                increment = f"freeze i64 {self.emit_temporary(increment)}"
            self.lines.append(f"{counter}n = {increment}")
        should_continue = self.emit_temporary(f"icmp slt i64 {counters[exit_factor]}n, {stop}")
        self.start_block(
            f"br i1 {should_continue}, label %{header}, label %{exit_label}", exit_label
        )

    def emit_multiple(self, x: Value, factor: int) -> str:
        if x.constant is not None:
            return str(x.constant * factor)
        text = self.format_value(x)
        return text if factor == 1 else self.emit_temporary(f"mul i64 {text}, {factor}")

    def format_call(self, name: str, returns: Type | None, args: Sequence[tuple[str, str]]) -> str:
        if not self.declarations.get(name, "").startswith("declare"):
            types = ", ".join(type.split(" align")[0] for type, _ in args)
            self.declarations[name] = f"declare {format_type(returns)} @{name}({types})"
        return f"call {format_type(returns)} @{name}({', '.join(map(' '.join, args))})"

    def format_arguments(self, values: Sequence[Value]) -> list[tuple[str, str]]:
        return [(format_type(x.type), self.format_value(x)) for x in values]

    def emit_address(self, pointer: Value, offset: int) -> str:
        if not offset:
            return self.format_value(pointer)
        return self.emit_temporary(
            f"getelementptr i8, ptr {self.format_value(pointer)}, i64 {offset}"
        )

    def emit_instruction(self, instruction: Instruction) -> str | None:
        op, args, detail = instruction.op, instruction.args, instruction.attribute
        type = None if instruction.result is None else instruction.result.type
        if op in _BINARY:
            name = _BINARY[op][_COLUMN_BY_KIND[args[0].type.kind]]
            lhs, rhs = self.format_value(args[0]), self.format_value(args[1])
            return f"{name} {format_type(args[0].type)} {lhs}, {rhs}"
        if op in _INTRINSICS:
            name = _INTRINSICS[op][_COLUMN_BY_KIND[args[0].type.kind]]
            poison_flag = [("i1", "false")] if name in ("abs", "ctlz") else []
            return self.format_call(
                f"llvm.{name}.{_get_intrinsic_suffix(args[0].type)}",
                type,
                self.format_arguments(args) + poison_flag,
            )
        if op in ("load", "store", "stack", "offset", "atomic", "prefetch"):
            return self.emit_memory_instruction(instruction)
        match op:
            case "neg":
                return f"fneg {self.format_typed_values(*args)}"
            case "select" if detail == "unlikely":  # LLVM turns it into a branch.
                return f"select {self.format_typed_values(*args)}{_UNLIKELY_METADATA}"
            case "select":
                return self.emit_select(
                    args[0], args[1].type, self.format_value(args[1]), self.format_value(args[2])
                )
            case "cast" | "bitcast":
                assert type is not None
                name = op if op == "bitcast" else _get_cast_opcode(args[0].type, type)
                return f"{name} {self.format_typed_values(*args)} to {format_type(type)}"
            case "lane" if detail is None:
                return f"extractelement {self.format_typed_values(*args)}"
            case "lane":
                return f"extractelement {self.format_typed_values(*args)}, i32 {detail}"
            case "shuffle":
                lanes = ", ".join(f"i32 {lane}" if lane >= 0 else "i32 undef" for lane in detail)
                return (
                    f"shufflevector {self.format_typed_values(*args)}, <{len(detail)} x i32> "
                    f"<{lanes}>"
                )
            case "splat":
                assert type is not None
                return self.emit_splat(self.format_value(args[0]), type)
            case "vector":
                text = (
                    f"insertelement {format_type(type)} poison, "
                    f"{self.format_typed_values(args[0])}, i32 0"
                )
                for lane, x in enumerate(args[1:], 1):
                    partial = self.emit_temporary(text)
                    text = (
                        f"insertelement {format_type(type)} {partial}, "
                        f"{self.format_typed_values(x)}, i32 {lane}"
                    )
                return text
            case "call" if args[0].constant is None:
                return (
                    f"call {format_type(type)} "
                    f"{self.format_value(args[0])}({self.format_typed_values(*args[1:])})"
                )
            case "call":
                return self.format_call(args[0].constant, type, self.format_arguments(args[1:]))
            case "library":
                return self.format_call(detail, type, self.format_arguments(args))
            case "fence":
                return 'call void asm sideeffect "", "~{memory}"()'
            case "pause":
                x86 = self.target.is_x86
                return (
                    self.format_call("llvm.x86.sse2.pause", None, [])
                    if x86
                    else self.format_call("llvm.aarch64.hint", None, [("i32", "1")])
                )
            case "break":
                self.start_block(f"br label %{self.exit_labels[-1]}", next(self.fresh_names))
            case "return":
                self.start_block(
                    f"ret {self.format_typed_values(*args) or 'void'}", next(self.fresh_names)
                )
            case _:
                raise AssertionError(f"The loop IR has no operation {op}")
        return None

    def emit_select(self, mask: Value, type: Type, true: str, false: str, depth: int = 3) -> str:
        """Emit a select. Before AVX-512, LLVM packs a mask of three comparisons, so nested selects
        are cheaper.
        """
        op, text = self.get_defining_op(mask), format_type(type)
        may_pack = type.lanes > 1 and self.target.is_x86 and self.target.vector_bytes < 64
        parts = self.definitions[mask].args if may_pack and depth and op in _MASK_OPS else ()
        if not any(self.get_defining_op(x) in _MASK_OPS for x in parts):
            return f"select {self.format_typed_values(mask)}, {text} {true}, {text} {false}"
        inner = self.emit_temporary(self.emit_select(parts[0], type, true, false, depth - 1))
        true, false = (inner, false) if op == "and" else (true, inner)
        return self.emit_select(parts[1], type, true, false, depth - 1)

    def get_defining_op(self, x: Value) -> str | None:
        return self.definitions[x].op if x in self.definitions else None

    def emit_splat(self, scalar: str, type: Type) -> str:
        if type.kind == "b":
            # LLVM packs a mask that is live across blocks, and every mask combined with it, whereas
            # it rematerializes a comparison at each use.
            wide = I32.with_lanes(type.lanes)
            lanes = self.emit_temporary(
                self.emit_splat(self.emit_temporary(f"sext i1 {scalar} to i32"), wide)
            )
            return f"icmp slt {format_type(wide)} {lanes}, zeroinitializer"
        vector, lane = format_type(type), format_type(type.with_lanes(1))
        inserted = self.emit_temporary(f"insertelement {vector} poison, {lane} {scalar}, i32 0")
        zero_indices = f"{format_type(I32.with_lanes(type.lanes))} zeroinitializer"
        return f"shufflevector {vector} {inserted}, {vector} poison, {zero_indices}"

    def emit_memory_instruction(self, instruction: Instruction) -> str | None:
        # A tuple pattern is several times faster than a class pattern.
        match instruction.op, instruction.result, instruction.args, instruction.attribute:
            case "stack", Value() as result, _, (size, type):
                kind = format_type(type) if type else f"[{size} x i8]"
                self.allocas.append(
                    f"{self.format_value(result)} = alloca {kind}, align {64 if size >= 64 else 16}"
                )
                return None
            case "offset", _, [pointer, byte_offset], _:
                return f"getelementptr i8, {self.format_typed_values(pointer, byte_offset)}"
            case "load", result, [pointer], offset if result is not None:
                address = self.emit_address(pointer, offset)
                return f"load {format_type(result.type)}, ptr {address}, align 1"
            case "load", Value(type=type), [pointer, mask], offset:
                pointer_argument = (
                    f"ptr align {type.element_bytes}",
                    self.emit_address(pointer, offset),
                )
                args = [
                    pointer_argument,
                    *self.format_arguments([mask]),
                    (format_type(type), "zeroinitializer"),
                ]
                return self.format_call(
                    f"llvm.masked.load.{_get_intrinsic_suffix(type)}.p0", type, args
                )
            case "store", _, [pointer, value], offset:
                # LLVM would turn `x[i] = select(c, y, x[i])` into a masked store, which is ten
                # times slower on AMD CPUs. A volatile store prevents that.
                is_select = (
                    self.get_defining_op(value) == "select"
                    and self.get_defining_op(pointer) != "stack"
                )
                kind = " volatile" * (is_select and value.type.lanes > 1 and self.target.is_x86)
                return (
                    f"store{kind} {self.format_typed_values(value)}, ptr "
                    f"{self.emit_address(pointer, offset)}, align 1"
                )
            case "atomic", _, [pointer, _], "load":
                return (
                    f"load atomic {format_type(I64)}, {self.format_typed_values(pointer)} seq_cst, "
                    "align 8"
                )
            case "atomic", _, args, op:
                return f"atomicrmw {op} {self.format_typed_values(*args)} seq_cst"
            case "prefetch", _, [pointer], offset:
                l2_hint = [("i32", "0"), ("i32", "2"), ("i32", "1")]
                return self.format_call(
                    "llvm.prefetch.p0",
                    None,
                    [("ptr", self.emit_address(pointer, offset)), *l2_hint],
                )
        raise AssertionError(f"malformed {instruction}")
