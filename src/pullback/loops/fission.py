"""Loop fission: split a long dependency chain of vector arithmetic across several loops.

A CPU overlaps iterations only within its out-of-order window, which one long chain fills. So the
loop is strip-mined, each segment of the chain runs over a whole strip, and intermediate values are
spilled to the stack. No operation changes, so results are bit-exact.
"""

from collections.abc import Sequence
from typing import Any

from pullback.loops.builder import Builder
from pullback.loops.ir import I64, POINTER, Block, For, If, Instruction, Type, Value

_STRIP_ITERATIONS, _MIN_TRIP_COUNT = 8, 4
"""The iterations in one strip, and the smallest trip count of a loop that is split."""
_SEGMENT_CYCLES = 28
_MAX_OPS_PER_CYCLE = 1.5
"""A body with more vector operations per cycle of critical path has enough parallelism already."""
_LATENCY_CYCLES = {"add": 3, "sub": 3, "mul": 3, "cast": 4, "fma": 4, "div": 10, "sqrt": 10}
"""Cycles for floating-point operations. Any other operation takes about one."""


def split_dependency_chains(b: Builder) -> None:
    """Split the innermost loops of a function whose only loop-carried values are variables."""
    block = b.function.body
    allocas = [x.result for x in block if isinstance(x, Instruction) and x.op == "stack"]
    pending = [block]
    while pending:
        for index, statement in enumerate(block := pending.pop()):
            match statement:
                case If(_, then, otherwise):
                    pending += then, otherwise
                case For(_, _, stop, step, body):
                    instructions = [
                        x for x in body if isinstance(x, Instruction) and x.op != "library"
                    ]
                    if len(instructions) < len(body):
                        pending.append(body)
                    elif step == 1 and (stop.constant or _STRIP_ITERATIONS) >= _MIN_TRIP_COUNT:
                        block[index] = _DependencyChain(b, instructions, allocas).split_loop(
                            statement
                        )


def _get_latency(instruction: Instruction) -> int:
    result = instruction.result
    if result is None or result.type.lanes == 1 or instruction.op in ("bitcast", "load"):
        return 0
    return _LATENCY_CYCLES.get(instruction.op, 1) if result.type.kind == "f" else 1


def _append_instruction(
    block: Block, op: str, type: Type, *args: Value, detail: Any = None
) -> Value:
    block.append(Instruction(op, result := Value(args[0].builder, type, 0), args, detail))
    return result


class _DependencyChain:
    """A loop body, with the cycle at which each of its values is scheduled."""

    def __init__(self, b: Builder, body: Sequence[Instruction], allocas: Sequence[Any]) -> None:
        self.b, self.body = b, body
        self.spill_slots: dict[Value, Value] = {}
        self.definitions = {x.result: x for x in body if x.result is not None}
        self.carried: set[Value] = set(allocas)
        """Values that depend on a variable, and so on the previous iteration. They stay in the last
        segment.
        """
        earliest_cycle: dict[Value, int] = {}
        for value, definition in self.definitions.items():
            if self.carried.isdisjoint(definition.args):
                earliest_cycle[value] = _get_latency(definition) + max(
                    [0, *(earliest_cycle.get(x, 0) for x in definition.args)]
                )
            else:
                self.carried.add(value)
        self.critical_path_cycles = max(earliest_cycle.values(), default=0)
        self.latest_cycle = dict.fromkeys(self.definitions, self.critical_path_cycles)
        """An as-late-as-possible schedule, which minimizes the number of live values."""
        for value, definition in reversed(self.definitions.items()):
            for x in definition.args if value not in self.carried else ():
                if x in self.latest_cycle:
                    self.latest_cycle[x] = min(
                        self.latest_cycle[x], self.latest_cycle[value] - _get_latency(definition)
                    )

    def should_rematerialize(self, value: Value) -> bool:
        """Whether `value` is cheaper to recompute in each segment than to spill and reload."""
        is_scalar_or_mask = value.type.lanes == 1 or value.type.kind == "b"
        return is_scalar_or_mask or self.definitions[value].op in ("load", "splat", "bitcast")

    def find_segment_values(
        self, outputs: Sequence[Value], start: int
    ) -> tuple[set[Value], list[Value]]:
        """Return the values that a segment from cycle `start` computes, and reloads, for
        `outputs`.
        """
        computed, reloaded, pending = set(), dict[Value, None](), list(outputs)
        while pending:
            value = pending.pop()
            if value in self.definitions and value not in computed:
                if self.latest_cycle[value] > start or self.should_rematerialize(value):
                    computed.add(value)
                    pending += self.definitions[value].args
                else:
                    reloaded[value] = None
        return computed, list(reloaded)

    def split_loop(self, loop: For) -> For:
        b, segment_count = self.b, self.critical_path_cycles // _SEGMENT_CYCLES
        is_wide = (
            sum(x.type.lanes > 1 for x in self.definitions)
            > _MAX_OPS_PER_CYCLE * self.critical_path_cycles
        )
        if segment_count < 2 or is_wide:
            return loop
        outputs = [x for effect in self.body if effect.result is None for x in effect.args]

        def choose_split_cycle(ideal: int) -> int:
            candidates = range(ideal - _SEGMENT_CYCLES // 4, ideal + _SEGMENT_CYCLES // 4 + 1, 2)
            return min(
                candidates,
                key=lambda cycle: (
                    6 * len(self.find_segment_values(outputs, cycle)[1]) + abs(cycle - ideal)
                ),
            )

        starts = [
            -1,
            *(
                choose_split_cycle(self.critical_path_cycles * n // segment_count)
                for n in range(1, segment_count)
            ),
        ]
        strip_start, header, segments = Value(b, I64, 0), Block(), Block()
        end = _append_instruction(header, "add", I64, strip_start, b.constant(_STRIP_ITERATIONS))
        end = _append_instruction(header, "min", I64, end, loop.stop)
        live: list[Value] = []
        for start in reversed(starts):
            spilled = [x for x in live if self.latest_cycle[x] > start]
            computed, reloaded = self.find_segment_values(spilled if segments else outputs, start)
            live = [x for x in dict.fromkeys(live + reloaded) if x not in spilled]
            segment = For(Value(b, I64, 0), strip_start, end, 1, [])
            self.emit_segment(
                segment,
                {loop.induction_var: segment.induction_var},
                reloaded,
                computed,
                spilled if segments else None,
            )
            segments.insert(0, segment)
        return For(strip_start, loop.start, loop.stop, _STRIP_ITERATIONS, header + segments)

    def emit_segment(
        self, segment: For, value_map: dict[Value, Value], reloaded: Sequence[Value],
        computed: set[Value],
        spilled: Sequence[Value] | None,
    ) -> None:  # fmt: skip
        """Emit the body of `segment`. The last one, whose `spilled` is None, gets the side
        effects.
        """
        block = segment.body
        iteration = _append_instruction(block, "sub", I64, segment.induction_var, segment.start)

        def emit_slot_address(value: Value) -> Value:
            size = value.type.element_bytes * value.type.lanes
            if value not in self.spill_slots:
                self.spill_slots[value] = self.b.alloca(_STRIP_ITERATIONS * size)
            byte_offset = _append_instruction(block, "mul", I64, iteration, self.b.constant(size))
            return _append_instruction(
                block, "offset", POINTER, self.spill_slots[value], byte_offset
            )

        value_map |= {
            x: _append_instruction(block, "load", x.type, emit_slot_address(x), detail=0)
            for x in reloaded
        }
        for instruction in self.body:
            args = tuple(value_map.get(x, x) for x in instruction.args)
            if instruction.result is not None and instruction.result in computed:
                value_map[instruction.result] = _append_instruction(
                    block,
                    instruction.op,
                    instruction.result.type,
                    *args,
                    detail=instruction.attribute,
                )
            elif instruction.result is None and spilled is None:
                block.append(Instruction(instruction.op, None, args, instruction.attribute))
        for value in spilled or ():
            block.append(
                Instruction("store", None, (emit_slot_address(value), value_map[value]), 0)
            )
