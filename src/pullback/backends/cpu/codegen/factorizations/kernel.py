"""The kernel of a `VectorizedLapack`, which factorizes a group of matrices at a time."""

from contextlib import ExitStack

from pullback.backends.cpu import tuning
from pullback.backends.cpu.codegen.factorizations.arrays import Matrix, Scratch, Vector
from pullback.backends.cpu.codegen.factorizations.eigh import emit_eigh
from pullback.backends.cpu.codegen.factorizations.orthogonal import factor_qr
from pullback.backends.cpu.codegen.factorizations.svd import emit_svd
from pullback.backends.cpu.codegen.parallel_tasks import TaskGrid, choose_task_count
from pullback.compiler.stages.memory_planning import round_up
from pullback.loops.arithmetic import get_register_type
from pullback.loops.builder import Builder
from pullback.loops.ir import POINTER, Value
from pullback.loops.target import Target
from pullback.primitives.linalg.lapack import VectorizedLapack
from pullback.runtime.structs import StructView


def estimate_cycles(op: VectorizedLapack) -> float:
    return op.operand.size * tuning.VECTORIZED_LAPACK_ELEMENT_CYCLES


def emit_task(
    b: Builder, op: VectorizedLapack, target: Target, table: Value, memory: Value, task: Value
) -> tuple[int, int]:
    """Emit the body of one task. Return the task count and the scratch bytes per task."""
    dtype, shape = op.operand.dtype, op.operand.shape[-2:]
    lanes = tuning.VECTORS_PER_MATRIX_GROUP * target.get_vector_width(dtype.itemsize)
    assert op.count >= lanes
    group_count = -(-op.count // lanes)
    grid = TaskGrid.from_trip_counts([group_count], choose_task_count(estimate_cycles(op)))
    scratch = Scratch(memory, get_register_type(dtype).with_lanes(lanes))
    *outputs, operand = (StructView(table).read(i, POINTER) for i in range(len(op.results) + 1))
    with ExitStack() as stack:
        (group,) = grid.enter_loops(stack, task, [group_count])
        start = b.op("min", group * lanes, op.count - lanes)  # The last group is shifted inwards.
        a = scratch.allocate_matrix(*shape)
        _load_group(a, operand, start)
        for output, result in zip(outputs, _emit_factorization(op, scratch, a), strict=True):
            _store_group(result, output, start)
    return grid.task_count, round_up(scratch.allocated_bytes)


def _emit_factorization(op: VectorizedLapack, scratch: Scratch, a: Matrix) -> list[Matrix]:
    if op.routine == "qr":
        reflectors = factor_qr(scratch, a)
        q = scratch.allocate_identity(*op.results[0].shape[-2:])
        reflectors.multiply(q, is_identity=True)
        a.clear_lower_triangle()
        return [q, a.crop(*op.results[1].shape[-2:])]
    if op.routine == "eigh":
        w, vectors = emit_eigh(scratch, a, op.is_lower, has_vectors=len(op.results) > 1)
        return [_as_row(w), *vectors]
    if len(op.results) == 1:
        return [_as_row(emit_svd(scratch, a, ())[0])]
    s, (u, v) = emit_svd(scratch, a, (op.results[0].shape[-1], op.results[2].shape[-2]))
    return [u, _as_row(s), v.transpose()]


def _as_row(x: Vector) -> Matrix:
    return Matrix(x.pointer, x.type, (1, x.size), (0, x.stride))


def _locate_element(
    matrix: Matrix, batch: Value, start: Value, index: tuple[Value, Value]
) -> tuple[Value, int]:
    """Return the address of `index` in matrix `start` of the row-major `batch`, and the bytes
    between matrices.
    """
    (m, n), (i, j), itemsize = matrix.shape, index, matrix.type.element_bytes
    return matrix.b.offset(batch, ((start * m + i) * n + j) * itemsize), m * n * itemsize


def _load_group(matrix: Matrix, batch: Value, start: Value) -> None:
    b, scalar_type = matrix.b, matrix.type.with_lanes(1)
    with matrix.loop_over_elements() as index:
        pointer, stride = _locate_element(matrix, batch, start, index)
        lanes = range(matrix.type.lanes)
        matrix[index] = b.vector([b.load(pointer, scalar_type, lane * stride) for lane in lanes])


def _store_group(matrix: Matrix, batch: Value, start: Value) -> None:
    with matrix.loop_over_elements() as index:
        (pointer, stride), x = _locate_element(matrix, batch, start, index), matrix[index]
        for lane in range(matrix.type.lanes):
            matrix.b.store(pointer, matrix.b.extract_lane(x, lane), lane * stride)
