"""A stable merge sort, which replaces the calls to NumPy that long sorts otherwise make."""

from pullback.compiler.rewrites.driver import Rules
from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.frozen import frozen
from pullback.core.primitive import Primitive
from pullback.core.types import ArrayType
from pullback.loops.builder import Builder
from pullback.loops.ir import I32, I64, POINTER, Value
from pullback.primitives.elementwise import convert
from pullback.primitives.shapes import move_axis
from pullback.primitives.slices import take_range
from pullback.primitives.sorting import Argsort, Sort, argsort, take_along, to_signed_keys
from pullback.runtime.structs import StructView

rules = Rules()


@frozen
class MergeSort(Primitive):
    """A stable argsort along the last axis of int64 keys, the most significant first.

    Its second result is one row of temporary storage.
    """

    multiple_results = True

    def abstract_eval(self, *keys: ArrayType) -> list[ArrayType]:
        shape = keys[0].shape
        return [ArrayType(shape, dtypes.int32), ArrayType(shape[-1:], dtypes.int32)]


@rules.register(Argsort)
def expand_argsort(op: Argsort, *keys: Array) -> Array:
    if (decomposed := op.decompose(*keys)) is not None:
        return decomposed
    last_axis = keys[0].ndim - 1
    rows = [convert(to_signed_keys(move_axis(x, op.axis, last_axis)), dtypes.int64) for x in keys]
    order, _ = MergeSort().bind(*[~x if op.descending else x for x in rows])
    return move_axis(take_range(order, last_axis, range(op.count)), last_axis, op.axis)


@rules.register(Sort)
def expand_sort(op: Sort, x: Array) -> Array:
    if x.dtype != dtypes.int64:
        return take_along(x, argsort([x], op.axis), op.axis)
    # `Argsort` decomposes into a `Sort` of packed int64 keys, which must not expand to it again.
    last_axis = x.ndim - 1
    order, _ = MergeSort().bind(move_axis(x, op.axis, last_axis))
    return take_along(x, move_axis(order, last_axis, op.axis), op.axis)


def emit_merge_sort(b: Builder, table: Value, key_type: ArrayType, key_count: int) -> None:
    """Emit a bottom-up `MergeSort` of the buffers in `table`: the keys, then the two results."""
    *keys, order, temporary = (StructView(table).read(i, POINTER) for i in range(key_count + 2))
    length = key_type.shape[-1]
    pass_count = (length - 1).bit_length()
    with b.loop(key_type.size, 0, max(length, 1)) as row_start:
        row_keys = [b.offset(x, row_start * I64.element_bytes) for x in keys]
        buffers = [b.offset(order, row_start * I32.element_bytes), temporary]
        # The passes alternate between the buffers, and the last one must write `order`.
        source, destination = map(b.variable, buffers[::-1] if pass_count % 2 else buffers)
        with b.loop(length) as i:
            b.store(b.offset(source.value, i * I32.element_bytes), b.cast(i, I32))
        with b.loop(pass_count) as pass_index:
            run_length = b.constant(1) << pass_index
            with b.loop((length - 1 + 2 * run_length) / (2 * run_length)) as pair_index:
                bounds = [b.op("min", (2 * pair_index + k) * run_length, length) for k in range(3)]
                _emit_merge(b, row_keys, source.value, destination.value, *bounds)
            source.value, destination.value = destination.value, source.value


def _emit_merge(
    b: Builder, keys: list[Value], source: Value, destination: Value, start: Value, middle: Value,
    end: Value,
) -> None:  # fmt: skip
    """Merge the sorted indices `source[start:middle]` and `source[middle:end]`, branch-free."""
    left, right = b.variable(start), b.variable(middle)
    with b.loop(end, start) as position:
        i, j = left.value, right.value
        first, second = (
            b.load(b.offset(source, b.op("min", k, end - 1) * I32.element_bytes), I32)
            for k in (i, j)
        )
        is_second_less = None
        for key in reversed(keys):
            x, y = (
                b.load(b.offset(key, b.cast(k, I64) * I64.element_bytes), I64)
                for k in (first, second)
            )
            is_second_less = (
                y < x if is_second_less is None else b.select(y.eq(x), is_second_less, y < x)
            )
        takes_second = (i >= middle) | ((j < end) & is_second_less)
        address = b.offset(destination, position * I32.element_bytes)
        b.store(address, b.select(takes_second, second, first))
        left.value, right.value = b.select(takes_second, i, i + 1), b.select(takes_second, j + 1, j)
