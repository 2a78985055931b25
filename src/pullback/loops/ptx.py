"""The loop IR for NVIDIA GPUs: GPU-only instructions, and emission for LLVM's NVPTX backend.

Vectors serve only as wide memory accesses, and every access is aligned to its size.
"""

from dataclasses import dataclass, field

from pullback.loops.builder import Builder
from pullback.loops.ir import I32, POINTER, Function, Instruction, Module, Type, Value
from pullback.loops.llvm_emitter import FunctionEmitter, format_type
from pullback.loops.target import Target

WARP_SIZE = 32
MIN_CAPABILITY, MAX_CAPABILITY = 75, 90
"""Compute capabilities. The driver compiles PTX of the highest for any later device too."""


def make_target(capability: int) -> Target:
    supported = max(
        candidate
        for candidate in (MIN_CAPABILITY, 80, 86, MAX_CAPABILITY)
        if candidate <= capability
    )
    return Target("nvptx64-nvidia-cuda", f"sm_{supported}", "", vector_bytes=16, registers=255)


@dataclass(repr=False)
class KernelFunction(Function):
    """A kernel function. Its parameters point to device memory."""

    threads: int = WARP_SIZE
    """Threads per block."""
    read_only: set[int] = field(default_factory=set)
    """The indices of the parameters whose memory is constant while the kernel runs."""
    prefers_registers: bool = False
    """Whether to spend registers on loads in flight, at the cost of occupancy."""


def emit_thread_index(b: Builder) -> Value:
    return b.emit_pure("register", I32, [], "tid")


def emit_block_index(b: Builder) -> Value:
    return b.emit_pure("register", I32, [], "ctaid")


def emit_barrier(b: Builder) -> None:
    """Synchronize the threads of the block, and make their writes visible."""
    b.emit_effectful("barrier", None, [])


def allocate_shared(b: Builder, size: int) -> Value:
    """Allocate `size` bytes of the block's shared memory."""
    return b.emit_effectful("shared", POINTER, [], size)  # type: ignore[no-any-return]


def shuffle_xor(x: Value, lane_mask: int) -> Value:
    """Return `x` from the lane whose index is this one's xor `lane_mask`. The whole warp must call
    it.
    """
    b, bits = x.builder, Type("u", x.type.bits)
    widened = b.cast(b.bitcast(x, bits), Type("u", max(32, bits.bits)))
    result = None
    for shift in range(0, widened.type.bits, 32):
        word = b.emit_effectful("exchange", I32, [b.cast(widened >> shift, I32)], lane_mask)
        part = b.cast(b.bitcast(word, Type("u", 32)), widened.type) << shift
        result = part if result is None else result | part
    assert result is not None
    return b.bitcast(b.cast(result, bits), x.type)


def emit_atomic_rmw(op: str, pointer: Value, x: Value) -> Value:
    """Atomically "add", "min" or "max" `x` at `pointer`, and return the old value."""
    return x.builder.emit_effectful("update", x.type, [pointer, x], op)  # type: ignore[no-any-return]


def compare_and_swap(pointer: Value, expected: Value, new: Value) -> Value:
    """Atomically store the integer `new` if `pointer` holds `expected`. Return the old value."""
    return new.builder.emit_effectful("swap", new.type, [pointer, expected, new])  # type: ignore[no-any-return]


def emit_nvptx_text(
    module: Module, target: Target, printer: type[FunctionEmitter] | None = None
) -> str:
    declarations: dict[str, str] = {}
    lines = [f'target triple = "{target.triple}"']
    for name, function in module.functions.items():
        lines += (printer or PtxFunctionEmitter)(target, declarations).emit_function(
            name, function, False
        )
    lines += [text for name, text in declarations.items() if name not in module.functions]
    return "\n".join([*lines, "attributes #0 = { nounwind noinline }"])


def compute_fingerprint(entry: KernelFunction) -> str:
    """Return a key that is equal for identical kernels. `repr` would omit the types of
    constants.
    """
    return emit_nvptx_text(Module({"kernel": entry}), make_target(MAX_CAPABILITY))


class PtxFunctionEmitter(FunctionEmitter):
    sync_scope = 'syncscope("device")'

    def emit_function(self, name: str, function: Function, exported: bool) -> list[str]:
        self.function_name = name
        lines = super().emit_function(name, function, exported)
        if isinstance(function, KernelFunction):
            parameters = ", ".join(
                f"ptr {'noalias readonly ' * (n in function.read_only)}{self.format_value(x)}"
                for n, x in enumerate(function.parameters)
            )
            bound = (
                f'"nvvm.maxntid"="{function.threads}"'
                + ' "nvvm.minctasm"="1"' * function.prefers_registers
            )
            lines[0] = f"define ptx_kernel void @{name}({parameters}) convergent {bound} {{"
        return lines

    def emit_instruction(self, instruction: Instruction) -> str | None:
        match instruction:
            case Instruction("register", _, _, name):
                return self.format_call(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32, [])
            case Instruction("barrier"):
                return self.format_call(
                    "llvm.nvvm.barrier.cta.sync.aligned.all", None, [("i32", "0")]
                )
            case Instruction("exchange", _, [x], lane_mask):
                operands = "-1", self.format_value(x), str(lane_mask), str(WARP_SIZE - 1)
                return self.format_call(
                    "llvm.nvvm.shfl.sync.bfly.i32", I32, [("i32", n) for n in operands]
                )
            case Instruction("shared", Value() as result, _, size):
                name = f"{self.function_name}_shared{result.number}"
                self.declarations[name] = (
                    f"@{name} = internal addrspace(3) global [{size} x i8] undef, align 16"
                )
                return f"addrspacecast ptr addrspace(3) @{name} to ptr"
            case Instruction("update", Value(type=type), args, op):
                prefix = "f" if type.kind == "f" else "u" * (type.kind == "u" and op != "add")
                return (
                    f"atomicrmw {prefix}{op} {self.format_typed_values(*args)} {self.sync_scope} "
                    "monotonic"
                )
            case Instruction("swap", Value(type=type), args):
                text = (
                    f"cmpxchg {self.format_typed_values(*args)} {self.sync_scope} monotonic "
                    "monotonic"
                )
                return f"extractvalue {{{format_type(type)}, i1}} {self.emit_temporary(text)}, 0"
            case Instruction("load", Value(type=type), [pointer, mask], offset):
                return self.emit_predicated_load(type, pointer, offset, mask)
            case Instruction("load" | "store", result, args):
                type = (args[1] if result is None else result).type
                text = super().emit_instruction(instruction) or ""
                return f"{text.removesuffix('1')}{max(type.element_bytes, 1) * type.lanes}"
        return super().emit_instruction(instruction)

    def emit_predicated_load(self, type: Type, pointer: Value, offset: int, mask: Value) -> str:
        """Emit a masked read-only load as inline PTX. LLVM would branch, and schedules such short
        blocks badly.
        """
        count, word = type.lanes, format_type(type.with_lanes(1))
        registers = [f"${n}" for n in range(count)]
        destination, width = (
            (f"{{{', '.join(registers)}}}", f".v{count}") if count > 1 else ("$0", "")
        )
        code = "".join(f"mov.b{type.bits} {register}, 0; " for register in registers)
        code += (
            f"@${count + 1} ld.global.nc{width}.b{type.bits} {destination}, [${count}+{offset}];"
        )
        constraints = f"={'r' if type.bits == 32 else 'l'}," * count + "l,b"
        returns = f"{{{', '.join([word] * count)}}}" if count > 1 else word
        operands = self.format_typed_values(pointer, mask)
        call = f'call {returns} asm "{code}", "{constraints}"({operands})'
        if count == 1:
            return f"{call} nounwind memory(none)"
        words, text = self.emit_temporary(f"{call} nounwind memory(none)"), "poison"
        for lane in range(count):
            partial = self.emit_temporary(text) if lane else text
            element = self.emit_temporary(f"extractvalue {returns} {words}, {lane}")
            text = f"insertelement {format_type(type)} {partial}, {word} {element}, i32 {lane}"
        return text
