"""XLA's C interface, as indices of 8-byte words. It is declared in jaxlib's xla/ffi/api/c_api.h."""

import re
from enum import IntEnum
from functools import cache
from pathlib import Path

import jax

OLDEST_VERSION, NEXT_MAJOR_VERSION = (0, 3), (1, 0)  # A minor version only adds to the structs.
METADATA_EXTENSION = 1
FAILED_PRECONDITION = 9
REQUEST_BYTES = {
    "Error_Create": 28,
    "Error_Destroy": 24,
    "ThreadPool_Schedule": 40,
    "ThreadPool_NumThreads": 32,
}
# A struct starts with its size. Those at these words lie inside the frame, so none may grow.
INNER_BYTES = {5: 40, 10: 40, 15: 48}


class Frame(IntEnum):
    EXTENSION = 1
    API = 2
    CONTEXT = 3
    OPERAND_COUNT = 7
    OPERANDS = 9
    RESULT_COUNT = 12
    RESULTS = 14
    ATTRIBUTES = 20  # In the order of their names.


class Api(IntEnum):
    Error_Create = 6
    Error_Destroy = 8
    ThreadPool_Schedule = 17
    ThreadPool_NumThreads = 18


BUFFER_DATA = 3
ARRAY_SIZE, ARRAY_DATA = 1, 2
STRING_DATA, STRING_SIZE = 0, 1
EXTENSION_TYPE, EXTENSION_METADATA = 1, 3
METADATA_VERSION, API_VERSION = 3, 4


def header() -> Path:
    return Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h"


@cache
def version() -> tuple[int, ...]:
    """The installed interface's, or () if its header is missing."""
    text = header().read_text("utf-8") if header().is_file() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))
