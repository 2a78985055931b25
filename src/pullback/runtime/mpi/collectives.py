"""Collective messages, and the generated code that passes them to MPI.

MPI matches collectives only by order, and a mismatch is undefined behavior. So the processes first
compare a signature of the program and call site, and transfer data only if all are equal. Every
call is nonblocking, so that a waiting process can yield its core.
"""

from enum import IntEnum
from typing import Literal

from pullback.core import dtypes
from pullback.core.array import Values
from pullback.core.frozen import frozen
from pullback.core.types import ArrayType
from pullback.loops.builder import Builder, define_function
from pullback.loops.ir import I32, I64, POINTER, Module, Operand, Value
from pullback.runtime import thread_pool
from pullback.runtime.callback import Callback
from pullback.runtime.mpi import launcher
from pullback.runtime.structs import WORD_BYTES, StructView

Kind = Literal["psum", "all_gather", "psum_scatter", "all_to_all", "ppermute"]

FUNCTIONS = [
    "MPI_Iallreduce", "MPI_Iallgather", "MPI_Ireduce_scatter_block", "MPI_Ialltoall", "MPI_Isend",
    "MPI_Irecv", "MPI_Test",
]  # fmt: skip
_MAX_SPINS, _SLEEP_MICROSECONDS = 1 << 17, 200
"""After about 20 ms of waiting for the other processes, a process sleeps between polls."""
_STATUS_BYTES = 128
"""More than an MPI_Status takes in any implementation."""


class WorldField(IntEnum):
    """The words of `pullback_world`. A handle is passed as a word, whatever its type in C."""

    THREAD = 0
    """The one thread that may communicate."""
    COMMUNICATOR = 1
    MAX = 2
    SUM = 3
    BYTE = 4
    INT32 = 5
    INT64 = 6
    UINT32 = 7
    UINT64 = 8
    FLOAT32 = 9
    FLOAT64 = 10


class CallbackReason(IntEnum):
    """Why the machine code calls back."""

    WRONG_THREAD = 0
    MISMATCH = 1
    NEW_GROUP = 2


@frozen
class Message:
    """One MPI operation, from a send buffer to a receive buffer."""

    kind: Kind
    replica_groups: tuple[tuple[int, ...], ...]
    count: int
    """The number of elements per process."""
    datatype: str
    """The name of a datatype in `WorldField`."""
    signature: int
    description: str
    """The text that a mismatch error shows."""
    source: int = -1
    destination: int = -1
    """For a ppermute, the peers' ranks within the replica group, or -1 for none."""

    @property
    def callback(self) -> Callback:
        return Callback(self._handle_callback, [ArrayType((), dtypes.int64)], [], message=self)

    def _handle_callback(self, callback_reason: Values) -> list[Values]:
        world = launcher.get_world()
        world.check_thread()
        if callback_reason == CallbackReason.MISMATCH:
            raise world.make_mismatch_error(self.description)
        world.create_group_communicator(self.replica_groups)
        return []


def get_communicator_symbol(call_index: int) -> str:
    """Return the symbol that holds the communicator of `call_index`. It is 0 until that is
    created.
    """
    return f"pullback_team{call_index}"


def emit_collective(
    b: Builder, module: Module, message: Message, call_index: int, table: Value, context: Value
) -> None:
    """Emit `message` on the buffers in `table`. The generated code returns 1 on failure."""
    _emit_helpers(module)
    world, slot = (
        StructView(b.symbol("pullback_world")),
        b.symbol(get_communicator_symbol(call_index)),
    )
    with b.if_then(b.call("agree", I32, message.signature, slot, context, call_index).ne(0)):
        b.emit_return(1)
    send_buffer, receive_buffer = (
        StructView(table).read(0, POINTER),
        StructView(table).read(1, POINTER),
    )
    count_and_type, sum_op = (
        (message.count, world.read(WorldField[message.datatype])),
        world.read(WorldField.SUM),
    )
    calls: list[tuple[Operand | str, ...]]
    match message.kind:
        case "psum":
            calls = [("MPI_Iallreduce", send_buffer, receive_buffer, *count_and_type, sum_op)]
        case "psum_scatter":
            calls = [
                ("MPI_Ireduce_scatter_block", send_buffer, receive_buffer, *count_and_type, sum_op)
            ]
        case "all_gather":
            calls = [
                ("MPI_Iallgather", send_buffer, *count_and_type, receive_buffer, *count_and_type)
            ]
        case "all_to_all":
            calls = [
                ("MPI_Ialltoall", send_buffer, *count_and_type, receive_buffer, *count_and_type)
            ]
        case "ppermute":
            transfers = (
                ("MPI_Irecv", receive_buffer, message.source),
                ("MPI_Isend", send_buffer, message.destination),
            )
            calls = [
                (name, data, *count_and_type, peer, 0)
                for name, data, peer in transfers
                if peer >= 0
            ]
    requests = [b.alloca(WORD_BYTES) for _ in calls]
    for (function, *args), request in zip(calls, requests):
        b.call(function, I32, *args, b.load(slot, I64), request)  # type: ignore[arg-type]
    for request in requests:
        b.call("complete", None, request, 0)


def _emit_helpers(module: Module) -> None:
    define_function(module, "agree", _emit_signature_check, [I64, POINTER, POINTER, I64], I32)
    define_function(module, "complete", _emit_wait, [POINTER, I64], None)


def _emit_signature_check(
    b: Builder, signature: Value, communicator: Value, context: Value, call_index: Value
) -> None:
    """Emit a barrier that compares `signature`. It returns nonzero if an exception is set."""
    world = StructView(b.symbol("pullback_world"))
    table, reason = StructView(b.alloca(WORD_BYTES)), StructView(b.alloca(WORD_BYTES))

    def emit_callback_if(condition: Value, callback_reason: CallbackReason) -> None:
        with b.if_then(condition):
            reason.write(0, int(callback_reason))
            table.write(0, reason.pointer)
            with b.if_then(
                b.call("pullback_call_back", I32, context, call_index, table.pointer).ne(0)
            ):
                b.emit_return(1)

    thread = b.call("PyThread_get_thread_ident", I64)
    emit_callback_if(thread.ne(world.read(WorldField.THREAD)), CallbackReason.WRONG_THREAD)
    local, maxima, request = (
        StructView(b.alloca(2 * WORD_BYTES)),
        StructView(b.alloca(2 * WORD_BYTES)),
        b.alloca(WORD_BYTES),
    )
    local.write(0, signature)  # max(-x) is -min(x), so one reduction detects any mismatch.
    local.write(1, 0 - signature)
    handles = map(world.read, [WorldField.INT64, WorldField.MAX, WorldField.COMMUNICATOR])
    b.call("MPI_Iallreduce", I32, local.pointer, maxima.pointer, 2, *handles, request)
    b.call("complete", None, request, 1)
    emit_callback_if((maxima.read(0) + maxima.read(1)).ne(0), CallbackReason.MISMATCH)
    emit_callback_if(b.load(communicator, I64).eq(0), CallbackReason.NEW_GROUP)
    b.emit_return(0)


def _emit_wait(b: Builder, request: Value, may_sleep: Value) -> None:
    """Emit a wait for `request`. Transfers progress only when polled, so they disable
    `may_sleep`.
    """
    done, status, spins = b.alloca(WORD_BYTES), b.alloca(_STATUS_BYTES), b.variable(0)
    with b.infinite_loop():
        b.call("MPI_Test", I32, request, done, status)
        b.break_if(b.load(done, I32).ne(0))
        spins.value = thread_pool.emit_spin(b, spins.value)
        with b.if_then(spins.value * may_sleep > _MAX_SPINS):
            b.call("usleep", I32, b.constant(_SLEEP_MICROSECONDS, I32))
