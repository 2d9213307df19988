"""`accelerate` keeps the meaning of Python's numbers and objects, and takes jit's keywords."""

import threading
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close
from harness import needs_native
from jax import lax
from training import X, assert_same_program, compilations

import jconv

W = jnp.linspace(-1, 1, 81).reshape(3, 3, 3, 3) / 9
ONES = jnp.ones(3)


def conv(x, w=W):
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def assert_identical(actual, expected):
    """With the type of each leaf, and whether it is weak."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(ours) is type(theirs) and jax.typeof(ours) == jax.typeof(theirs)
        np.testing.assert_allclose(ours, theirs, 1e-6 if isinstance(theirs, jax.Array) else 0)


RATES = [0.5, 0.25, 0.999999999, 1 - 1e-12, -0.0, 0.0, 3.0]
AS_DATA = {
    "a rate": (lambda x, s: x - s * x, RATES),
    "in 64 bits": (lambda x, s: x * (1 - s * 0.99999999), RATES),
    "rounded as asked": (lambda x, s: x * (1 - jnp.float32(s)), RATES),
    "a sign": (lambda x, s: 1 / (x * s), RATES),
    "a weak result": (lambda x, s: jnp.exp(s), RATES),
    "narrow": (lambda x, s: x.astype(jnp.bfloat16) * s, RATES),
    "returned": (lambda x, s: (x, s, 1 - s, s > 0.3, 7, "text"), RATES),
    "a step": (
        lambda x, n: (x / (1 - 0.999**n) * jnp.where(n % 2 == 0, n // 2, n / 3), n + 1),
        range(1, 9),
    ),
    "a seed": (lambda x, n: jax.random.normal(jax.random.fold_in(jax.random.key(0), n)), range(8)),
    "in a loop": (lambda x, s: lax.scan(lambda x, _: (x * s, None), x, length=2)[0], RATES),
    "under grad": (lambda x, s: jax.grad(lambda x: jnp.sin(s * x).sum())(x), RATES),
    "an instance test": (lambda x, s: x * (2 if isinstance(s, float) else 3) * s, RATES),
    "from NumPy": (lambda x, n: x * n, np.arange(6)),
}
AS_CONSTANTS = {
    "a size": (lambda x, n: jnp.tile(x, n), range(1, 6)),
    "a branch": (lambda x, n: x + 1 if n % 3 else x, range(6)),
    "a type test": (lambda x, s: x * (2 if type(s) is float else 3) * s, RATES),
    "a branch behind a type test": (
        lambda x, s: x if isinstance(s, float) and s > 2 else x * s,
        RATES,
    ),
    "behind an abstract type": (
        lambda x, n: x if isinstance(n, Real) and n > 4 else x * n,
        range(7),
    ),
    "64 bits in a loop": (lambda x, s: lax.fori_loop(0, 2, lambda _, x: x * (1 - s), x), RATES),
    "too large": (lambda x, n: (x, n * 2**40, x * (n / 7)), [1, 2, 3, 2**35]),
}


@pytest.mark.parametrize("name", AS_DATA | AS_CONSTANTS)
def test_a_number_that_keeps_changing(name):
    function, numbers = (AS_DATA | AS_CONSTANTS)[name]
    fast = jconv.accelerate(function)
    with compilations("<lambda>") as found:
        results = [fast(ONES, number) for number in numbers]
    for result, number in zip(results, numbers, strict=True):
        expected = function(ONES, number)
        if name == "returned":
            assert result[-1] == "text"
            result, expected = result[:-1], expected[:-1]
        if name == "too large":
            assert result[1] == expected[1]
            result, expected = result[2], expected[2]
        assert_identical(result, expected)
    assert len(found) == 3 if name in AS_DATA else len(found) > 3


def test_a_size_beside_a_rate_and_a_new_shape():
    def function(x, size, rate):
        return jnp.tile(x, size) * (rate / len(x))

    fast = jconv.accelerate(function)
    for size, length in [(1, 3), (2, 3), (3, 3), (3, 5)]:
        with compilations("function") as found:
            for rate in RATES:
                x = jnp.ones(length)
                assert_identical(fast(x, size, rate), function(x, size, rate))
        assert len(found) == (3 if size == 1 else 1)


def test_pythons_own_errors_come_through():
    fast = jconv.accelerate(lambda x, s: x * (1 / s))
    for rate in (1.0, 2.0, 4.0):
        fast(ONES, rate)
    with pytest.raises(ZeroDivisionError):
        fast(ONES, 0.0)


def test_equal_values_of_other_types_or_signs_are_told_apart():
    fast = jconv.accelerate(repr)
    values = [0.0, -0.0, 0, False, 0j, -0j, (0.0,), (-0.0,), np.int8(0), np.int16(0)]
    assert list(map(fast, values)) == list(map(repr, values))


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)

    def scaled(self, x):
        return conv(x) * self.inner.scale * self.table[0]

    __call__ = scaled


@dataclass(frozen=True)
class Frozen:
    inner: Plain
    table: np.ndarray = field(compare=False)


@needs_native
@pytest.mark.parametrize(
    ("kind", "bind"),
    [
        *[
            (kind, lambda line, it: partial(line(Plain.scaled), it))
            for kind in (Plain, Frozen, SimpleNamespace)
        ],
        (Plain, lambda line, it: line(it)),
        (Plain, lambda line, it: line(it.scaled)),
        (Plain, lambda line, it: partial(line(lambda g, x: g(x)), it.scaled)),
    ],
)
def test_an_object_is_seen_to_change(kind, bind):
    def program(line):
        it = kind(inner=Plain(scale=1.0, lock=threading.Lock()), table=np.ones(2, np.float32))
        call = bind(line, it)
        results = [call(X)]
        for scale in (2.0, jnp.float32(3), jnp.float32(4)):
            it.inner.scale = scale
            results.append(call(X))
        it.table[0] = 5
        return results, call(X)

    assert_same_program(program)


def test_an_object_that_is_unchanged_compiles_once_and_keeps_its_identity():
    first, second = Plain(), Plain()
    fast = jconv.accelerate(lambda it: (it is first, it))
    with compilations("<lambda>") as found:
        results = [fast(it) for it in (first, first, second)]
    assert results == [(True, first), (True, first), (False, second)] and len(found) == 2


def test_changes_to_an_object_are_kept_or_refused():
    def count(it, x):
        it.calls += 1
        return x * it.calls

    fast, it = jconv.accelerate(count), Plain(calls=0)
    for calls in (0, 1, 0, 1):
        it.calls = calls
        assert fast(it, ONES)[0] == it.calls == calls + 1
    with pytest.raises(TypeError, match="stores a traced value in a Plain"):
        jconv.accelerate(lambda it, x: setattr(it, "x", x + 1))(it, ONES)


@pytest.mark.filterwarnings("ignore:Python iterable type")
def test_a_generator_and_a_traced_field():
    fast, numbers = jconv.accelerate(lambda source, x: x * next(source)), (n for n in (2, 3))
    assert [fast(numbers, ONES)[0] for _ in range(2)] == [2, 3]
    square = jconv.accelerate(lambda it: it.x**2)
    assert [jax.grad(lambda x: square(Plain(x=x)))(x) for x in (1.0, 2.0)] == [2, 4]


@dataclass
class Outputs:
    y: jax.Array
    notes: list


@needs_native
def test_each_call_gets_its_own_result():
    def program(line):
        call = line(lambda x: (Outputs(conv(x), [Plain(y=x + 1)]), {1}))
        (first, a), (second, b) = call(X), call(2 * X)
        first.notes.append("changed")
        assert len(second.notes) == 1 and a == b and a is not b
        return first.y, second.y, second.notes[0].y, jax.grad(lambda x: call(x)[0].y.sum())(X)

    assert_same_program(program)


def test_a_weak_result_stays_weak():
    def function(x):
        return conv(x), jnp.asarray(2.0), jnp.sin(1.0) * 2

    for outer in (lambda f: f, jax.jit):
        weak = [leaf.weak_type for leaf in outer(jconv.accelerate(function))(X)]
        assert weak == [False, True, True]


def test_arrays_compile_once():
    fast = jconv.accelerate(conv)
    with compilations("conv") as found:
        for x in (jnp.asarray(X), jnp.asarray(X), X):
            fast(x, W)
    assert len(found) == 1


def test_static_and_donated_arguments():
    def function(mode, x, y, *, name):
        return x * len(mode) + y, name

    for options in (
        {"static_argnums": 0, "static_argnames": "name", "donate_argnums": 2},
        {"static_argnames": ("mode", "name"), "donate_argnames": ["y"]},
        {"static_argnums": [-3], "donate_argnums": (2,)},
    ):
        x, y = jnp.ones(3), jnp.ones(3)
        result, name = jconv.accelerate(**options)(function)((1, 2), x, y, name="a")
        assert (result[0], name, x.is_deleted(), y.is_deleted()) == (3, "a", False, True)
    with pytest.raises(TypeError, match=r"jconv\.accelerate: donate is not a keyword"):
        jconv.accelerate(function, donate=1)
    with pytest.raises(TypeError, match="Plain is a class"):
        jconv.accelerate(Plain)


@needs_native
def test_shardings():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "a")
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("a"), jax.P()))
    fast = jconv.accelerate(conv, in_shardings=(split, whole), out_shardings=split)
    for outer in (lambda f: f, jax.jit):
        y = outer(fast)(X, W)
        assert y.sharding.is_equivalent_to(split, 4)
        assert_close(y, conv(X))
    text = fast.lower(X, W).compile().as_text()
    assert "jconv_native" in text and "all-gather" not in text


@needs_native
def test_lower():
    spec = jax.ShapeDtypeStruct(X.shape, X.dtype)
    lowered = jconv.accelerate(conv).lower(spec, W)
    assert isinstance(lowered, jax.stages.Lowered) and "jconv_native" in lowered.as_text()
    assert_close(lowered.compile()(X, W), conv(X))
    fast = jconv.accelerate(lambda n, x, rate, act: act(conv(x)) * rate * n, static_argnums=0)
    compiled = fast.lower(2, spec, 0.5, jnp.tanh).compile()
    assert "jconv_native" in compiled.as_text()
    assert_close(compiled(X, 0.25, jnp.tanh), jnp.tanh(conv(X)) / 2)
    with pytest.raises(TypeError):
        compiled(X, 0.25, jnp.sin)


def test_a_jaxpr_shows_the_ops_of_lax():
    text = str(jax.make_jaxpr(jax.grad(lambda x: jconv.accelerate(conv)(x).sum()))(X))
    assert "conv_general_dilated" in text and "jconv" not in text
