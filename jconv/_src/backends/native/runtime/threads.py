"""Share a program's tasks among threads.

Threads take tasks in order, and a stage starts when the one before it is done. The caller works
too, and waits only for tasks that have begun, so a busy or absent pool cannot block it.
"""

from enum import IntEnum

from jconv._src.backends.native.codegen.ir import WORD, Function, Pointer, Value
from jconv._src.backends.native.codegen.routine import FIND, SCRATCH

WORK, HELP = "jconv_work", "jconv_help"
SPINS = 2000  # Then a waiting thread yields, in case the one it waits for has no core.


class Header(IntEnum):
    """The first words of a program. Each stage follows: its last task + 1, and its routine."""

    WORKERS = 0
    TASKS = 1
    SHARED_BYTES = 2  # The scratch starts with these, and then has private bytes for each worker.
    PRIVATE_BYTES = 3
    STAGES = 4


class Job(IntEnum):
    """One run of a program. It is on the heap, since a helper may start after the call is over."""

    NEXT = 0
    DONE = 8  # The counters have a cache line each.
    HOLDERS = 16
    SEATS = 17
    TASKS = 18
    WORDS = 19
    BUFFERS = 20


def _add(job: Pointer, field: Job, amount: int = 1) -> Value:
    """Returns the value before."""
    return job.f.value(WORD, f"atomicrmw add {(job + field).address}, i64 {amount} acq_rel")


def wait_for(job: Pointer, tasks: Value) -> None:
    f, spins = job.f, job.f.variable(0)
    done = f"load atomic i64, {(job + Job.DONE).address} acquire, align 8"
    with f.repeat_while(lambda: f.value(WORD, done) < tasks):
        spins.set(spins.get() + 1)
        with f.when(spins.get() > SPINS):
            f.invoke("sched_yield")


def release(job: Pointer) -> None:
    with job.f.when(_add(job, Job.HOLDERS, -1).equals(1)):
        job.f.invoke("free", job)


def work_function() -> Function:
    """Runs tasks until none is left. Only a thread that holds a task may touch XLA's memory."""
    f = Function(WORK, 1)
    job = f.pointer(f.arguments[0], "int64")
    words, seat = job.follow(Job.WORDS), _add(job, Job.SEATS)
    task, stage, first = f.variable(_add(job, Job.NEXT)), f.variable(Header.STAGES), f.variable(0)
    with f.repeat_while(lambda: task.get() < job[Job.TASKS]):
        with f.repeat_while(lambda: task.get() >= words[stage.get()]):
            first.set(words[stage.get()])
            stage.set(stage.get() + 2)
            wait_for(job, first.get())
        routine, buffers = words + words[stage.get() + 1], job + Job.BUFFERS
        private = buffers[SCRATCH] + words[Header.SHARED_BYTES] + seat * words[Header.PRIVATE_BYTES]
        f.invoke(f.invoke(FIND, routine[0]), routine, buffers, task.get() - first.get(), private)
        _add(job, Job.DONE)
        task.set(_add(job, Job.NEXT))
    return f


def help_function() -> Function:
    """What a thread of the pool runs."""
    f = Function(HELP, 1)
    f.invoke(WORK, f.arguments[0])
    release(f.pointer(f.arguments[0], "int64"))
    return f
