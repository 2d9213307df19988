"""The one function that XLA calls. No Python runs in it, unless a routine is missing.

A call's results are the op's first, the scratch, and any others. It has three attributes: the
`keys` of its routines, their descriptions in `routines`, and the program's `words`. Executables
outlive versions of jconv, so a change to these must come with a new TARGET_NAME.
"""

import ctypes
import operator
import threading
from collections.abc import Iterable
from functools import cache, reduce

import jax

from jconv._src.backends.native.codegen.ir import Function, Operand, Pointer, Value
from jconv._src.backends.native.codegen.routine import FIND, FIRST, NUMBERS, RESULT
from jconv._src.backends.native.runtime import library, xla_ffi
from jconv._src.backends.native.runtime.jit import compiler
from jconv._src.backends.native.runtime.threads import (
    LINE_WORDS,
    STAGES,
    WORK,
    Header,
    Job,
    help_function,
    release,
    wait_for,
    work_function,
)
from jconv._src.backends.native.runtime.xla_ffi import Api, Frame
from jconv._src.compat import after_each_compilation

TARGET_NAME = "jconv_native_1"
KEYS, ROUTINES, WORDS = range(3)

_runner = library.immortal(ctypes.c_int64())  # Its address. An import compiles only the handler.
_runner_lock = threading.Lock()
_messages: dict[str, ctypes.Array] = {}  # XLA reads a message after Python has returned.
pool_size = library.immortal(ctypes.c_int64())  # As the last call for several workers found it.
_is_strange = library.immortal(ctypes.c_int64())
_STRANGE = "the structs of XLA's C interface have other sizes than this jconv knows"
_NO_MEMORY = "jconv: out of memory."


def _message(text: str) -> int:
    return ctypes.addressof(_messages.setdefault(text, ctypes.create_string_buffer(text.encode())))


def request(descriptions: Iterable[str]) -> None:
    """Start to compile these routines. Before the first of all, compile the code that runs them."""
    with _runner_lock:
        if not _runner.value:
            _build(library.find_function())
            _build(work_function())
            _runner.value = _build(_runner_function(_build(help_function())))
    for description in descriptions:
        library.request(description)


def _build(f: Function) -> int:
    with library.compiler_lock:
        return compiler().compile({f.name: str(f)})[0]


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
def _compile_missing(text: int, size: int) -> int:
    """For an executable from another process, or one that outran LLVM. Returns 0, or a message."""
    try:
        descriptions = ctypes.string_at(text, size).decode().split()
        request(descriptions)
        library.finish()
        if not library.compiled.issuperset(map(library.key_of, descriptions)):
            raise RuntimeError("LLVM failed on one of its kernels")
    except BaseException as error:  # ctypes would swallow it, and the call would go on.
        return _message(f"jconv cannot run this executable: {error}. Compile the function again.")
    return 0


def _ask(frame: Pointer, service: Api, *fields: Operand) -> Value:
    request = frame.f.words([xla_ffi.REQUEST_BYTES[service.name], 0, *fields])
    return frame.f.invoke(frame.follow(Frame.API)[service], request)


def _fail(frame: Pointer, message: Operand) -> None:
    frame.f.leave(_ask(frame, Api.Error_Create, message, xla_ffi.FAILED_PRECONDITION))


def _holds(struct: Pointer, word: int) -> Value:
    return struct[0] >= 8 * (word + 1)


def _is_as_expected(frame: Pointer) -> Value:
    sizes = [frame[word].equals(size) for word, size in xla_ffi.INNER_BYTES.items()]
    return reduce(operator.and_, [*sizes, _holds(frame.follow(Frame.API), max(Api))])


def why_xla_is_strange() -> str | None:
    """It is known once JAX has started its CPU back end."""
    return _STRANGE if _is_strange.value else None


def _state_version(frame: Pointer) -> None:
    """XLA's first call only asks which version of its interface the handler speaks."""
    f, extension = frame.f, frame.follow(Frame.EXTENSION)
    with f.when(~extension.as_word().equals(0)):
        kind = (extension + xla_ffi.EXTENSION_TYPE).to("int32")[0]
        with f.when(kind.equals(xla_ffi.METADATA_EXTENSION)):
            metadata = extension.follow(xla_ffi.EXTENSION_METADATA)
            metadata[xla_ffi.METADATA_VERSION] = frame.follow(Frame.API)[xla_ffi.API_VERSION]
            f.pointer(ctypes.addressof(_is_strange), "int64")[0] = f.word(~_is_as_expected(frame))
            f.leave()


def _ask_python(frame: Pointer) -> None:
    f, routines = frame.f, frame.follow(Frame.ATTRIBUTES).follow(ROUTINES)
    python = f.word(ctypes.cast(_compile_missing, ctypes.c_void_p).value)
    message = f.invoke(python, routines[xla_ffi.STRING_DATA], routines[xla_ffi.STRING_SIZE])
    with f.when(~message.equals(0)):
        _fail(frame, message)


def _require_routines(frame: Pointer) -> None:
    f, keys = frame.f, frame.follow(Frame.ATTRIBUTES).follow(KEYS)
    for index in f.loop(0, keys[xla_ffi.ARRAY_SIZE]):
        with f.when(f.invoke(FIND, keys.follow(xla_ffi.ARRAY_DATA)[index]).equals(0)):
            _ask_python(frame)


def _workers(frame: Pointer, wanted: Value) -> Value:
    f, threads = frame.f, frame.f.words([1])
    with f.when(wanted > 1):
        error = _ask(frame, Api.ThreadPool_NumThreads, frame[Frame.CONTEXT], threads)
        with f.when(~error.equals(0)):  # There is no pool.
            _ask(frame, Api.Error_Destroy, error)
        f.pointer(ctypes.addressof(pool_size), "int64")[0] = threads[0]
    return f.clamp(threads[0], 1, wanted)


def _new_job(frame: Pointer, words: Pointer) -> Pointer:
    f, operands = frame.f, frame[Frame.OPERAND_COUNT]
    workers = _workers(frame, words[Header.WORKERS])
    job = f.pointer(f.invoke("calloc", Job.TAKEN + STAGES * workers * LINE_WORDS, 8), "int64")
    with f.when(job.as_word().equals(0)):
        _fail(frame, _message(_NO_MEMORY))
    for side, start, first, end in [
        (Frame.RESULTS, RESULT, 0, 2),
        (Frame.OPERANDS, FIRST, 0, operands),
        (Frame.RESULTS, RESULT + operands, 2, frame[Frame.RESULT_COUNT]),
    ]:
        for index in f.loop(first, end):
            job[Job.BUFFERS + start + index] = frame.follow(side).follow(index)[xla_ffi.BUFFER_DATA]
    job[Job.BUFFERS + NUMBERS] = (words + Header.NUMBERS).as_word()
    for word in range(Job.WORDS):
        job[word] = words[word]
    job[Job.WORDS], job[Job.WORKERS], job[Job.HOLDERS] = words.as_word(), workers, workers
    return job


def _runner_function(helper: int) -> Function:
    f = Function("jconv_run", 1)
    frame = f.pointer(f.arguments[0], "int64")
    _require_routines(frame)
    words = frame.follow(Frame.ATTRIBUTES).follow(WORDS).follow(xla_ffi.ARRAY_DATA)
    job = _new_job(frame, words)
    for _ in f.loop(1, job[Job.WORKERS]):
        error = _ask(frame, Api.ThreadPool_Schedule, frame[Frame.CONTEXT], helper, job)
        with f.when(~error.equals(0)):
            _ask(frame, Api.Error_Destroy, error)
            release(job)
    f.invoke(WORK, job)
    wait_for(job, sum(words[Header.TASKS + stage] for stage in range(STAGES)))
    release(job)
    return f


@cache
def address() -> int:
    f = Function("jconv_handler", 1)
    frame, runner = (
        f.pointer(f.arguments[0], "int64"),
        f.pointer(ctypes.addressof(_runner), "int64"),
    )
    _state_version(frame)
    with f.when(~_is_as_expected(frame)):
        _fail(frame, _message(f"jconv: {_STRANGE}."))
    with f.when(~_holds(frame.follow(Frame.RESULTS).follow(0), xla_ffi.BUFFER_DATA)):
        _fail(frame, _message(f"jconv: {_STRANGE}."))
    with f.when(runner[0].equals(0)):
        _ask_python(frame)
    f.leave(f.invoke(runner[0], frame))
    return _build(f)


def register() -> None:
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address())
    jax.ffi.register_ffi_target(TARGET_NAME, jax.ffi.pycapsule(function), platform="cpu")
    after_each_compilation(library.finish)  # So that a first call needs no Python either.
