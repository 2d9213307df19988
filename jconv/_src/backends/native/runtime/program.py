"""Stages of tasks, and the call that hands them to XLA."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jconv._src.backends.native.codegen.routine import Routine, encode
from jconv._src.backends.native.codegen.vectors import LINE_BYTES
from jconv._src.backends.native.runtime import library
from jconv._src.backends.native.runtime.handler import TARGET_NAME, request
from jconv._src.backends.native.runtime.threads import STAGES, Header
from jconv._src.core.geometry import Ints, round_up


class Stage(NamedTuple):
    tasks: int
    routine: Routine  # Its argument is the task's number.


class Space:
    """Hands out scratch in whole cache lines."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        start = self.size
        self.size += round_up(size, LINE_BYTES)
        return start


@dataclass(frozen=True)
class Program:
    stages: Sequence[Stage]  # At most STAGES.
    shared_bytes: int
    private_bytes: int
    workers: int
    numbers: Ints = ()  # The bits of each.

    @property
    def scratch_bytes(self) -> int:
        return self.shared_bytes + self.workers * self.private_bytes

    def link(self) -> dict[str, Any]:
        """Request the routines, and return the attributes of the call."""
        routines: dict[int, str] = {}

        def key_of(template: Routine) -> int:
            description = library.describe(template)
            routines[key := library.key_of(description)] = description
            return key

        words = [self.workers, *[0] * (2 * STAGES)]
        words += [self.shared_bytes, self.private_bytes, *self.numbers]
        for index, stage in enumerate(self.stages):
            if stage.tasks:
                words[Header.TASKS + index], words[Header.ROUTINES + index] = (
                    stage.tasks,
                    len(words),
                )
                words += encode(stage.routine, key_of)
        request(routines.values())
        return {
            "keys": np.array(list(routines), np.int64),
            "routines": " ".join(routines.values()),
            "words": np.array(words, np.int64),
        }

    def __call__(self, result: jax.ShapeDtypeStruct, *operands: Array) -> Array:
        return self.run([result], operands)[0]

    def run(
        self, results: Sequence[jax.ShapeDtypeStruct], operands: Sequence[Array]
    ) -> list[Array]:
        # Scratch is a second result, so that XLA owns it and uses the memory again.
        kinds = results[0], jax.ShapeDtypeStruct((self.scratch_bytes,), np.uint8), *results[1:]
        first, _, *others = jax.ffi.ffi_call(TARGET_NAME, kinds)(*operands, **self.link())
        return [first, *others]
