"""Run a whole program with and without the added line, and compare all that it reports."""

import contextlib
import logging
from unittest import mock

import jax
import numpy as np
from cases import normal

import jconv
from jconv._src.backends.native.runtime.program import Program

_rng = np.random.default_rng(0)
X, Y = normal(_rng, 4, 8, 8, 3), normal(_rng, 4, 8, 8, 2)
STEPS = 4


@contextlib.contextmanager
def native_calls():
    """Collects the native programs that are lowered in the block."""
    programs, link = [], Program.link
    with mock.patch.object(Program, "link", lambda self: programs.append(self) or link(self)):
        yield programs


@contextlib.contextmanager
def compilations(name):
    """Collects a message for each time that a function of this name is compiled."""
    found, logger = [], logging.getLogger("jax._src.interpreters.pxla")
    with (
        mock.patch.object(logger, "isEnabledFor", return_value=True),
        mock.patch.object(
            logger,
            "log",
            lambda _, text, *args: found.extend([text] * (args[:1] == (f"jit({name})",))),
        ),
    ):
        yield found


def _as_numbers(leaf):
    is_key = hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def assert_same_program(program, plain=lambda function: function):
    """`program(line)` returns its losses, parameters, statistics and random streams."""
    expected = jax.tree.leaves(program(plain))
    with native_calls() as programs:
        actual = jax.tree.leaves(program(jconv.accelerate))
        if not programs:  # An earlier test may have compiled all of it.
            jax.clear_caches()
            program(jconv.accelerate)
    assert programs
    for ours, theirs in zip(map(_as_numbers, actual), map(_as_numbers, expected), strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, 2e-4, 2e-5)
        else:
            np.testing.assert_array_equal(ours, theirs)
