"""The native half of the thread pool, written in the kernel language.

A job is a program of steps and one or more frames. With one frame, the threads share each step:
all tasks of all steps are numbered in one sequence, a thread draws the next number, and waits
until as many tasks are done as precede its step. Nobody waits for a thread that holds no task,
so a sleeping or descheduled one delays nothing. With several frames, each a chunk of the batch's
rows, a thread draws a frame and runs the whole program on it alone.

A loop repeats a job of one frame, and moves some bytes before and after each turn.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu import frame
from shoal.backends.cpu.language import Cpu, Function, Pointer, Value
from shoal.base.memory import address_of

# The words of a job. After them come each step's first task number, the total, and the frames.
# A frame's first SLOTS slots, and SCRATCH, are offsets into WORKSPACE. Each thread's scratch, and
# with several frames its slots, lie THREAD_BYTES after the last one's.
_PROGRAM, _STEPS, _FRAME_COUNT, _FRAME_WORDS, SLOTS, WORKSPACE, SCRATCH, THREAD_BYTES = range(8)
# The two counters have cache lines to themselves.
_NEXT, _DONE, JOB_WORDS = 24, 40, 56
# The words of a pool. Sixteen are room enough for any system's mutex or condition.
MUTEX, CONDITION, POOL_WORDS = 0, 16, 48
_EPOCH, _JOB, _ACTIVE, _SLEEPERS, _STARTED, _TAKEN, IDLE_SPINS, _CALLERS_CORE = range(32, 40)
# The words of Linux's set of cores.
_CORE_WORDS = 16
# The words of a loop: the next turn, the turn to stop before, the address that is told the turn,
# that of the bool which lets it go on, and the numbers of moves before and after. These follow.
TURN, _STOP, _COUNTER, _GOING, _BEFORE, _AFTER, _LOOP_WORDS = range(7)
# The words of a move. Its target and source go a step further with each turn.
_TARGET, _SOURCE, _TARGET_STEP, _SOURCE_STEP, _BYTES, _MOVE_WORDS = range(6)


def job(program: NDArray[np.int64], frames: NDArray[np.int64]) -> NDArray[np.int64]:
    """`program` has a kernel and its operands for each step, and must outlive the job."""
    words = np.concatenate([np.zeros(JOB_WORDS + len(program) + 1, np.int64), frames.ravel()])
    words[: _FRAME_WORDS + 1] = address_of(program), len(program), *frames.shape
    return words


def move(target: NDArray[Any], source: NDArray[Any], steps: tuple[int, int] = (0, 0)) -> list[int]:
    return [address_of(target), address_of(source), *steps, min(target.nbytes, source.nbytes)]


def loop(
    turn: int,
    stop: int,
    counter: NDArray[np.int64],
    going: NDArray[np.bool_],
    before: Sequence[list[int]],
    after: Sequence[list[int]],
) -> NDArray[np.int64]:
    head = [turn, stop, address_of(counter), address_of(going), len(before), len(after)]
    return np.array([word for part in (head, *before, *after) for word in part], np.int64)


def functions(cpu: Cpu) -> list[Function]:
    """`serve(pool)` is for the pool's threads, and these are for the caller, whose pool may be 0:

    run(pool, job)
    repeat(pool, job, loop)
    """
    work = _work(cpu)
    run = _run(cpu, work)
    return [work, run, _repeat(cpu, run), _serve(cpu, work)]


def _step(
    k: Function, job: Pointer, step: Value, words: Value, task: Value | int, scratch: Value | int
) -> Value:
    program = job[_PROGRAM].as_pointer("int64")
    return k.invoke(program[step * 2], program[step * 2 + 1], words, task, scratch)


def _frame(job: Pointer, number: Value | int) -> Pointer:
    return job + (job[_STEPS] + (JOB_WORDS + 1) + job[_FRAME_WORDS] * number)


def _place_slots(k: Function, job: Pointer, words: Pointer, start: Value) -> None:
    with k.loop(job[SLOTS] + frame.HEADER, start=frame.HEADER) as slot:
        words[slot] += start


def _work(cpu: Cpu) -> Function:
    k = Function("work", 2, cpu)
    job, thread = k.arguments[0].as_pointer("int64"), k.arguments[1]
    start = job[WORKSPACE] + thread * job[THREAD_BYTES]
    scratch, ends = start + job[SCRATCH], job + JOB_WORDS
    ticket = k.variable(0)

    def draw(total: Value) -> Value:
        ticket.value = (job + _NEXT).atomic("add", 1)
        return ticket.value < total

    with k.when(job[_FRAME_COUNT] > 1):
        with k.while_(lambda: draw(job[_FRAME_COUNT])):
            words = _frame(job, ticket.value)
            _place_slots(k, job, words, start)
            with (
                k.loop(job[_STEPS]) as step,
                k.loop(_step(k, job, step, words.address(), -1, 0)) as task,
            ):
                _step(k, job, step, words.address(), task, scratch)
        k.leave(0)

    current = k.variable(0)
    with k.while_(lambda: draw(ends[job[_STEPS]])):
        with k.while_(lambda: ticket.value >= ends[current.value + 1]):
            current.value += 1
        before = ends[current.value]
        k.spin_while(lambda: (job + _DONE).atomic_load() < before)
        _step(k, job, current.value, _frame(job, 0).address(), ticket.value - before, scratch)
        (job + _DONE).atomic("add", 1)
    return k


def _run(cpu: Cpu, work: Function) -> Function:
    k = Function("run", 2, cpu)
    pool, job = (argument.as_pointer("int64") for argument in k.arguments)
    ends = job + JOB_WORDS
    job[_NEXT] = job[_DONE] = 0
    with k.when(job[_FRAME_COUNT].equals(1)):
        _place_slots(k, job, _frame(job, 0), job[WORKSPACE])
        job[SLOTS] = 0  # They stay placed, so a job of one frame can be run again.
    with k.loop(job[_STEPS]) as step:
        ends[step + 1] = ends[step] + _step(k, job, step, _frame(job, 0).address(), -1, 0)
    nothing_to_share = job[_FRAME_COUNT].equals(1) & ends[job[_STEPS]].equals(job[_STEPS])
    with k.when(pool.address().equals(0) | nothing_to_share):
        k.leave(k.invoke(work, job.address(), 0))

    with k.when((pool + _TAKEN).atomic("xchg", 1).equals(1)):
        k.leave(k.invoke(work, job.address(), 0))

    (pool + _JOB).atomic("xchg", job.address())
    (pool + _EPOCH).atomic("add", 1)
    with k.when((pool + _SLEEPERS).atomic_load() > 0):
        if "linux" in cpu.triple:
            pool[_CALLERS_CORE] = _current_core(k)
        k.call("pthread_mutex_lock", [pool + MUTEX], "int32")
        k.call("pthread_mutex_unlock", [pool + MUTEX], "int32")
        k.call("pthread_cond_broadcast", [pool + CONDITION], "int32")
    k.invoke(work, job.address(), 0)
    # A thread counts itself active before it looks for a job, so after this none can hold ours.
    (pool + _JOB).atomic("xchg", 0)
    k.spin_while(lambda: (pool + _ACTIVE).atomic_load() > 0)
    (pool + _TAKEN).atomic("xchg", 0)
    return k


def _repeat(cpu: Cpu, run: Function) -> Function:
    k = Function("repeat", 3, cpu)
    pool, job, words = (argument.as_pointer("int64") for argument in k.arguments)

    def make_moves(first: Value | int, count: Value, turn: Value) -> None:
        with k.loop(count) as i:
            each = words + ((i + first) * _MOVE_WORDS + _LOOP_WORDS)
            target = (each[_TARGET] + each[_TARGET_STEP] * turn).as_pointer("uint8")
            source = (each[_SOURCE] + each[_SOURCE_STEP] * turn).as_pointer("uint8")
            k.call("memcpy", [target, source, each[_BYTES]])

    with k.loop(words[_STOP], start=words[TURN]) as turn:
        words[_COUNTER].as_pointer("int64")[0] = turn
        make_moves(0, words[_BEFORE], turn)
        k.invoke(run, pool.address(), job.address())
        flags = _frame(job, 0)
        with k.when(~(flags[frame.FAULTS] | flags[frame.GAVE_UP]).equals(0)):
            k.leave(0)
        make_moves(words[_BEFORE], words[_AFTER], turn)
        words[TURN] = turn + 1
        with k.when(~words[_GOING].as_pointer("bool")[0]):
            k.leave(0)
    return k


def _serve(cpu: Cpu, work: Function) -> Function:
    k = Function("serve", 1, cpu)
    pool = k.arguments[0].as_pointer("int64")
    thread = (pool + _STARTED).atomic("add", 1) + 1
    seen = k.variable(0)

    def idle() -> Value:
        return (pool + _EPOCH).atomic_load().equals(seen.value)

    with k.while_(lambda: k.constant(True, "bool")):
        spins = k.variable(0)
        with k.while_(lambda: idle() & (spins.value < pool[IDLE_SPINS])):
            k.pause()
            spins.value += 1
        with k.when(idle()):
            k.call("pthread_mutex_lock", [pool + MUTEX], "int32")
            (pool + _SLEEPERS).atomic("add", 1)
            with k.while_(idle):
                k.call("pthread_cond_wait", [pool + CONDITION, pool + MUTEX], "int32")
            (pool + _SLEEPERS).atomic("add", -1)
            k.call("pthread_mutex_unlock", [pool + MUTEX], "int32")
            if "linux" in cpu.triple:
                leave_core(k, pool[_CALLERS_CORE])
        seen.value = (pool + _EPOCH).atomic_load()
        (pool + _ACTIVE).atomic("add", 1)
        job = (pool + _JOB).atomic_load()
        with k.when(~job.equals(0)):
            k.invoke(work, job, thread)
        (pool + _ACTIVE).atomic("add", -1)
    return k


def _current_core(k: Function) -> Value:
    return k.call("sched_getcpu", [], "int32").cast("int64")


def leave_core(k: Function, core: Value) -> None:
    """Linux often wakes a thread on its waker's core, and is slow to part the two.

    Banning that core for a moment moves it. Where no other is allowed, the ban fails.
    """
    with k.when(_current_core(k).equals(core) & (core >= 0) & (core < 64 * _CORE_WORDS)):
        cores = Pointer(k, k.reserve(f"[{_CORE_WORDS} x i64]"), "int64")
        arguments = [k.constant(0, "int32"), k.value(8 * _CORE_WORDS), cores]
        with k.when(k.call("sched_getaffinity", arguments, "int32").equals(0)):
            allowed = cores[core // 64]
            for word in (allowed & (k.value(1) << core % 64 ^ -1), allowed):
                cores[core // 64] = word
                k.call("sched_setaffinity", arguments, "int32")
