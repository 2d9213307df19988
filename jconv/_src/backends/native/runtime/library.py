"""The compiled routines, in a hash table that native code can read."""

import base64
import ctypes
import hashlib
import io
import pickle
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from jconv._src.backends.native.codegen.ir import Function
from jconv._src.backends.native.codegen.routine import FIND, Routine, write
from jconv._src.backends.native.runtime.jit import compiler

SLOTS = 1 << 14  # Each is a key and an address. A process holds a few hundred routines.


def immortal(memory: Any) -> Any:
    """XLA may still be running while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    return memory


_table = immortal((ctypes.c_int64 * (2 * SLOTS))())
requested: set[int] = set()
compiled: set[int] = set()  # Those of them that are in the table.
_queue: list[tuple[int, str, str]] = []  # The key, name and IR of each that LLVM has yet to see.
_queue_lock = threading.Lock()
compiler_lock = threading.Lock()  # Held until the addresses are published.


@cache
def build_id() -> str:
    """Changes with the source, since the meaning of a routine's words may."""
    sources = sorted(Path(__file__).parents[3].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]


def describe(template: Routine) -> str:
    """Text from which any process with this build can compile the routine."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, protocol=4)
    pickler.fast = True  # Without a memo, equal templates have equal bytes.
    pickler.dump(template)
    return f"{build_id()}:{base64.b64encode(stream.getvalue()).decode()}"


def key_of(description: str) -> int:
    return int.from_bytes(hashlib.sha256(description.encode()).digest()[:8]) >> 1 | 1


def request(description: str) -> None:
    """Have the routine compiled on another thread, while JAX lowers and compiles the rest."""
    key = key_of(description)
    with _queue_lock:
        if key in requested:
            return
        build, _, pickled = description.partition(":")
        if build != build_id():
            raise RuntimeError("it was compiled with another version of jconv")
        if len(requested) >= SLOTS - 1:
            raise RuntimeError(f"jconv has no room for more than {SLOTS - 1} kernels in a process")
        template = pickle.loads(base64.b64decode(pickled))
        name = f"jconv_{type(template).__name__}_{key:x}"
        _queue.append((key, name, write(template, name)))
        requested.add(key)
        if len(_queue) == 1:
            with suppress(RuntimeError):  # No thread can start, so `finish` is left all the work.
                threading.Thread(target=finish, name="jconv compiler", daemon=False).start()


def finish() -> None:
    """Returns once every routine that has been requested is in the table."""
    with compiler_lock:
        with _queue_lock:
            batch, _queue[:] = _queue[:], []
        if not batch:
            return
        keys, names, texts = zip(*batch, strict=True)
        try:
            addresses = compiler().compile(dict(zip(names, texts, strict=True)))
        except BaseException:
            requested.difference_update(keys)  # A call that needs one will ask again.
            raise
        for key, address in zip(keys, addresses, strict=True):
            slot = (key >> 1) % SLOTS
            while _table[2 * slot]:
                slot = (slot + 1) % SLOTS
            _table[2 * slot + 1], _table[2 * slot] = address, key
        compiled.update(keys)


def find_function() -> Function:
    """From a key to its routine's address, or to 0."""
    f = Function(FIND, 1)
    (key,) = f.arguments
    table, slot = f.pointer(ctypes.addressof(_table), "int64"), f.variable((key >> 1) % SLOTS)
    with f.repeat_while(lambda: table[2 * slot.get()] > 0):
        with f.when(table[2 * slot.get()].equals(key)):
            f.leave(table[2 * slot.get() + 1])
        slot.set((slot.get() + 1) % SLOTS)
    return f
