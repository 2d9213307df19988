"""Share a program's tasks among threads.

Each worker has a run of neighbouring tasks, and helps with the others' runs once its own is done.
A stage starts when the one before it is over. The caller works too, and waits only for tasks that
have begun, so a busy or absent pool cannot block it.
"""

from enum import IntEnum

from jconv._src.backends.native import system
from jconv._src.backends.native.codegen.ir import WORD, Function, Operand, Pointer, Value
from jconv._src.backends.native.codegen.routine import EXTRAS, FIND, SCRATCH

WORK, HELP = "jconv_work", "jconv_help"
STAGES, MAX_BUFFERS, LINE_WORDS = 2, 32, 8
MAX_EXTRAS = MAX_BUFFERS - EXTRAS  # The operands of a call beyond its first two.
SPINS = 100  # Then a waiting thread yields, in case the one it waits for has no core.


class Header(IntEnum):
    """The first words of a program."""

    WORKERS = 0
    TASKS = 1  # Of each stage.
    ROUTINES = TASKS + STAGES  # The offset of each stage's words.
    SHARED_BYTES = ROUTINES + STAGES  # Scratch has these, then private bytes for each worker.
    PRIVATE_BYTES = SHARED_BYTES + 1
    NUMBERS = PRIVATE_BYTES + 1


class Job(IntEnum):
    """One run of a program. It is on the heap, since a helper may start after the call is over."""

    WORKERS = Header.WORKERS
    TASKS = Header.TASKS
    WORDS = TASKS + STAGES
    HOLDERS = WORDS + 1
    SEATS = WORDS + 2
    BUFFERS = LINE_WORDS
    DONE = BUFFERS + MAX_BUFFERS + LINE_WORDS  # Each counter has a cache line to itself.
    TAKEN = DONE + LINE_WORDS  # One counter for each run of each stage.


def _add(job: Pointer, field: Operand, amount: Operand = 1) -> Value:
    """Returns the value before."""
    return job.f.value(WORD, f"atomicrmw add {(job + field).address}, {job.f.word(amount)} acq_rel")


def wait_for(job: Pointer, tasks: Operand) -> None:
    f, spins = job.f, job.f.variable(0)
    done = f"load atomic i64, {(job + Job.DONE).address} acquire, align 8"
    with f.repeat_while(lambda: f.value(WORD, done) < tasks):
        f.pause()
        spins.set(spins.get() + 1)
        with f.when(spins.get() > SPINS):
            f.invoke(system.yield_function())


def release(job: Pointer) -> None:
    with job.f.when(_add(job, Job.HOLDERS, -1).equals(1)):
        job.f.invoke("free", job)


def work_function() -> Function:
    """Runs tasks until none is left. Only a thread that holds a task may touch XLA's memory."""
    f = Function(WORK, 1)
    job, earlier = f.pointer(f.arguments[0], "int64"), f.variable(0)
    workers, seat = job[Job.WORKERS], _add(job, Job.SEATS)
    for stage in f.loop(0, STAGES):
        count = job[Job.TASKS + stage]
        for turn in f.loop(seat, seat + workers):
            run = turn % workers
            first, end = (count * n // workers for n in (run, run + 1))
            taken = Job.TAKEN + (stage * workers + run) * LINE_WORDS
            with f.when(first < end):
                _finish_run(
                    job, taken, tasks=(first, end), stage=stage, seat=seat, after=earlier.get()
                )
        earlier.set(earlier.get() + count)
    return f


def _finish_run(
    job: Pointer, taken: Value, tasks: tuple[Value, Value], stage: Value, seat: Value, after: Value
) -> None:
    f, (first, end) = job.f, tasks
    task, done = f.variable(first + _add(job, taken)), f.variable(0)
    with f.repeat_while(lambda: task.get() < end):
        wait_for(job, after)
        words, buffers = job.follow(Job.WORDS), job + Job.BUFFERS
        routine = words + words[Header.ROUTINES + stage]
        private = buffers[SCRATCH] + words[Header.SHARED_BYTES] + seat * words[Header.PRIVATE_BYTES]
        f.invoke(f.invoke(FIND, routine[0]), routine, buffers, private, task.get())
        done.set(done.get() + 1)
        task.set(first + _add(job, taken))
    # Only once, since the counter's line takes up to 0.2 microseconds to change cores.
    with f.when(done.get() > 0):
        _add(job, Job.DONE, done.get())


def help_function() -> Function:
    """What a thread of the pool runs."""
    f = Function(HELP, 1)
    f.invoke(WORK, f.arguments[0])
    release(f.pointer(f.arguments[0], "int64"))
    return f
