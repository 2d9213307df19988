"""jconv.options sets the algorithm of all that is traced inside it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from plans import recorded_plans

import jconv

X, W = np.ones((1, 4, 9), np.float32), np.ones((4, 4, 3), np.float32)


def chosen(function=jconv.conv, **options):
    return [record.algorithm for record in jconv.explain(function, X, W, **options)]


def test_a_cached_jit_compiles_once_for_each_setting():
    conv = jax.jit(lambda x, w: jconv.conv(x, w))
    with recorded_plans() as plans:
        for name in ("lax", "matmul", "lax", "MatMul"):
            with jconv.options(algorithm=name):
                np.testing.assert_array_equal(conv(X, W), np.full((1, 4, 7), 12))
    assert [plan.algorithm for _, plan in plans] == ["lax", "matmul"]


def test_a_gradient_follows_the_options_of_its_op():
    def loss(x, w):
        with jconv.options(algorithm="matmul"):
            y = jconv.conv(x, w)
        return (y**2).sum()

    with jconv.options(algorithm="lax"):
        assert chosen(jax.grad(loss, (0, 1))) == ["matmul"] * 3


def test_nesting():
    automatic = chosen()
    with jconv.options(algorithm="lax"):
        with jconv.options(native=False):
            assert chosen() == ["lax"]
        with jconv.options(algorithm=None):
            assert chosen() == automatic
        with pytest.raises(KeyError), jconv.options(algorithm="matmul"):
            raise KeyError
        assert chosen() == ["lax"]
    assert chosen() == automatic != ["lax"]


def test_each_thread_has_its_own():
    both_inside = threading.Barrier(2, timeout=60)

    def run(name):
        with jconv.options(algorithm=name):
            both_inside.wait()
            names = chosen()
            both_inside.wait()
        return names

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, ["lax", "matmul"])) == [["lax"], ["matmul"]]


def test_the_calls_own_algorithm_wins():
    with jconv.options(algorithm="lax"):
        assert chosen(algorithm="matmul") == ["matmul"]


def test_an_algorithm_that_declines_leaves_the_choice_automatic():
    (automatic,) = jconv.explain(jconv.conv, X, W, padding="causal")
    with jconv.options(algorithm="winograd"):
        (record,) = jconv.explain(jconv.conv, X, W, padding="causal")
    assert record == automatic and "'winograd' declines" in record.reason


def test_adapters_follow():
    for name in ("lax", "matmul"):
        with jconv.options(algorithm=name):
            assert chosen(lambda x, w: jconv.lax.conv_general_dilated(x, w, (1,), "SAME")) == [name]
            assert chosen(jconv.onnx.conv) == [name]


def test_bad_options():
    with pytest.raises(ValueError, match=r"^jconv.options: algorithm='fast' is unknown"):
        jconv.options(algorithm="fast")
    with pytest.raises(TypeError, match=r"^jconv.options: native must be True or False"):
        jconv.options(native="no")


@pytest.mark.parametrize(("value", "output"), [("0", "native=False"), ("off", "must be 0 or 1")])
def test_the_environment_sets_the_default(value, output):
    code = "import jconv._src.options as options; print(options.current.value)"
    result = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, "JCONV_NATIVE": value},
        capture_output=True,
        text=True,
    )
    assert output in result.stdout + result.stderr
