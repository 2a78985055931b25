"""The thread pool, as generated machine code. Workers never enter the interpreter.

A kernel is a function `(pointers, scratch, task, previous)`, where `previous` is the task that this
thread ran last in the same launch, or -1. Each thread starts on a fixed chunk of tasks, which keeps
its data in its cache from one kernel to the next. The caller also runs tasks, and reclaims the job
of a worker that has not started, so a descheduled worker costs little.

Transferring a cache line between cores can take 0.1 µs, so a worker's state for a short launch is
on one line, which only it and the caller access.
"""

from enum import IntEnum

from pullback.loops.builder import Builder, define_function
from pullback.loops.ir import I32, I64, POINTER, Module, Operand, Value
from pullback.runtime.structs import WORD_BYTES, Context, StructView
from pullback.runtime.thread_count import MAX_THREADS

_MAX_SPINS = 1 << 13
"""The number of polls, about 0.2 ms, after which an idle worker sleeps."""


class Pool(IntEnum):
    THREAD_COUNT = 0
    IS_BUSY = 1
    STARTED_COUNT = 2
    ARRAY_LOCK = 8
    """Guards the class and storage of arguments, if Python is free-threaded."""
    WORKERS = 16


class Worker(IntEnum):
    """The caller is worker 0. The first eight words are one cache line."""

    POSTED = 0
    """The `TaskSchedule` of an unclaimed job, or else 0."""
    DONE = 1
    ASLEEP = 2
    KERNEL = 3
    POINTERS = 4
    SCRATCH = 5
    TASK_COUNT = 6
    CHUNK_COUNT = 7
    NEXT_TASK = 16
    """The first unclaimed task of this worker's chunk, under work stealing."""
    LOCK = 17
    SIZE = 32


class TaskSchedule(IntEnum):
    STATIC = 1
    """Each thread runs one chunk. Moving a short task's data would cost more than waiting."""
    WORK_STEALING = 2
    """A thread that has finished its chunk steals tasks from the others."""


EXPORTS = ["pullback_parallel"]
POOL_BYTES = WORD_BYTES * (Pool.WORKERS + MAX_THREADS * Worker.SIZE)


def get_pool(b: Builder) -> StructView:
    return StructView(b.symbol("pullback_pool"))


def _get_worker(b: Builder, worker_index: Operand) -> StructView:
    return StructView(get_pool(b).get_address(worker_index * int(Worker.SIZE) + int(Pool.WORKERS)))


def emit_thread_pool(module: Module) -> None:
    define_function(
        module, "pullback_parallel", _emit_parallel_launch, [POINTER, POINTER, I64, I64, POINTER]
    )
    define_function(module, "work", _emit_task_loop, [POINTER, I64, I64])
    define_function(module, "serve", _emit_worker_loop, [I64])
    module.exported.update(EXPORTS)


def _emit_parallel_launch(
    b: Builder, kernel: Value, pointers: Value, task_count: Value, schedule: Value, context: Value
) -> None:
    """Emit the launcher, which runs `task_count` tasks of `kernel` and waits for them."""
    call_context, pool_state = StructView(context), get_pool(b)
    thread_count, scratch = (
        call_context.read(Context.THREAD_COUNT),
        call_context.read(Context.SCRATCH, POINTER),
    )
    is_serial = b.variable(1)
    with b.if_then(thread_count > 1):
        is_serial.value = b.atomic("xchg", pool_state.get_address(Pool.IS_BUSY), 1)
    with b.if_then(is_serial.value.ne(0)):  # Single-threaded, or another call is using the pool.
        with b.loop(task_count) as task:
            b.call(kernel, None, pointers, scratch, task, task - 1)
        b.emit_return()
    chunk_count = b.op("min", thread_count, task_count)
    with b.loop(chunk_count, pool_state.read(Pool.STARTED_COUNT) + 1) as worker_index:
        lock = b.call("PyThread_allocate_lock", POINTER)
        b.call("PyThread_acquire_lock", I32, lock, b.constant(1, I32))
        _get_worker(b, worker_index).write(Worker.LOCK, lock)
        b.call("PyThread_start_new_thread", I64, b.symbol("serve"), worker_index)
        pool_state.write(Pool.STARTED_COUNT, worker_index)
    with (
        b.if_then(schedule.eq(int(TaskSchedule.WORK_STEALING))),
        b.loop(chunk_count) as worker_index,
    ):
        _get_worker(b, worker_index).write(
            Worker.NEXT_TASK, task_count * worker_index / chunk_count
        )
    with b.loop(chunk_count) as worker_index:
        worker_scratch = b.offset(scratch, worker_index * call_context.read(Context.SCRATCH_BYTES))
        job = {Worker.KERNEL: kernel, Worker.POINTERS: pointers, Worker.SCRATCH: worker_scratch}
        for word, value in (
            job | {Worker.TASK_COUNT: task_count, Worker.CHUNK_COUNT: chunk_count}
        ).items():
            _get_worker(b, worker_index).write(word, value)
        _get_worker(b, worker_index).write(Worker.DONE, 0)
    with b.loop(chunk_count, 1) as worker_index:
        worker = _get_worker(b, worker_index)
        b.atomic("xchg", worker.get_address(Worker.POSTED), schedule)
        with b.if_then(b.atomic("xchg", worker.get_address(Worker.ASLEEP), 0).ne(0)):
            b.call("PyThread_release_lock", None, worker.read(Worker.LOCK, POINTER))
    b.call("work", None, _get_worker(b, 0).pointer, 0, schedule)
    with b.loop(chunk_count, 1) as worker_index:
        worker, spins = _get_worker(b, worker_index), b.variable(0)
        with b.if_then(b.atomic("xchg", worker.get_address(Worker.POSTED), 0).ne(0)):
            b.call("work", None, _get_worker(b, 0).pointer, worker_index, schedule)
        with b.or_else(), b.infinite_loop():
            b.break_if(b.atomic("load", worker.get_address(Worker.DONE)).ne(0))
            spins.value = emit_spin(b, spins.value)
    b.atomic("xchg", pool_state.get_address(Pool.IS_BUSY), 0)


def emit_spin(b: Builder, spins: Value) -> Value:
    """Emit one spin, and return `spins + 1`. Every 256th yields, in case of oversubscription."""
    b.emit_effectful("pause", None, [])
    with b.if_then((spins & 255).eq(255)):
        b.call("sched_yield", I32)
    return b.op("add", spins, 1)


def _emit_task_loop(b: Builder, worker: Value, chunk: Value, schedule: Value) -> None:
    """Emit the loop that runs the job of `worker`, starting at `chunk`."""
    worker_state, previous = StructView(worker), b.variable(-1)
    kernel, *kernel_args = (
        worker_state.read(x, POINTER) for x in (Worker.KERNEL, Worker.POINTERS, Worker.SCRATCH)
    )
    task_count, chunk_count = (
        worker_state.read(Worker.TASK_COUNT),
        worker_state.read(Worker.CHUNK_COUNT),
    )

    def emit_task(task: Value) -> None:
        b.call(kernel, None, *kernel_args, task, previous.value)
        previous.value = task

    with b.if_then(schedule.eq(int(TaskSchedule.STATIC))):
        with b.loop(
            task_count * (chunk + 1) / chunk_count, task_count * chunk / chunk_count
        ) as task:
            emit_task(task)
        b.emit_return()
    with b.loop(chunk_count) as offset:
        victim_chunk = (chunk + offset) % chunk_count
        with b.infinite_loop():
            task = b.atomic("add", _get_worker(b, victim_chunk).get_address(Worker.NEXT_TASK), 1)
            b.break_if(task >= task_count * (victim_chunk + 1) / chunk_count)
            emit_task(task)


def _emit_worker_loop(b: Builder, worker_index: Value) -> None:
    """Emit a worker thread's main loop: poll for a job, run it, and sleep when idle."""
    worker_state, spins = _get_worker(b, worker_index), b.variable(0)
    with b.infinite_loop():
        with b.if_then(b.atomic("load", worker_state.get_address(Worker.POSTED)).ne(0)):
            spins.value, schedule = (
                b.constant(0),
                b.atomic("xchg", worker_state.get_address(Worker.POSTED), 0),
            )
            with b.if_then(schedule.ne(0)):
                b.call("work", None, worker_state.pointer, worker_index, schedule)
                b.atomic("xchg", worker_state.get_address(Worker.DONE), 1)
        spins.value = emit_spin(b, spins.value)
        with b.if_then(spins.value > _MAX_SPINS):
            spins.value = b.constant(0)
            b.atomic("xchg", worker_state.get_address(Worker.ASLEEP), 1)
            # Stay awake if a job arrived, unless a caller saw the flag and will release the lock.
            should_sleep = b.variable(1)
            with b.if_then(b.atomic("load", worker_state.get_address(Worker.POSTED)).ne(0)):
                should_sleep.value = 1 - b.atomic(
                    "xchg", worker_state.get_address(Worker.ASLEEP), 0
                )
            with b.if_then(should_sleep.value.ne(0)):
                b.call(
                    "PyThread_acquire_lock",
                    I32,
                    worker_state.read(Worker.LOCK, POINTER),
                    b.constant(1, I32),
                )
