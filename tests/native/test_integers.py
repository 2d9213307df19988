"""The integer kernels are exact, with and without VNNI, beside unreadable pages."""

import itertools
from dataclasses import replace

import integer_oracle
import jax
import numpy as np
import pytest
from cases import integers, layer
from harness import Task, cpu_with, native_recipes, needs_native, run_program
from layers import SEEDS, random_layer, with_random_tile
from numpy.testing import assert_array_equal
from plans import recorded_plans

import jconv
from jconv import quant
from jconv._src.core.requantization import Requantization

pytestmark = needs_native
INT32 = np.iinfo(np.int32)
CPUS = [cpu_with(lanes, sums_bytes=vnni) for lanes in (4, 8, 16) for vnni in (False, True)]
every_cpu = pytest.mark.parametrize("cpu", CPUS, ids=lambda c: f"{c.vector_bytes}-{c.sums_bytes}")


def check(rng, task, cpu, x, x_zero, w, w_zero, rounding=None, alpha=None):
    """`w_zero` has the shape (groups, outputs, inputs, 1, ...), with 1 for the summed channels."""
    case, name = task.case, "x" if task.op == "conv" else "y"
    setattr(case, name, x.astype(float) - x_zero)
    case.w = (w.reshape(len(w_zero), -1, *w.shape[1:]) - w_zero).reshape(w.shape)
    channels, axis = w_zero.size, -1 if case.channels_last else 1
    bias, scales = (
        rng.integers(-9999, 9999, channels),
        rng.uniform(1e-4, 1e-3, channels).astype("f"),
    )
    sums = np.moveaxis(task.expected().astype(int), axis, -1) + bias
    dtype, rest = np.dtype(np.int32), [0, INT32.min, INT32.max]
    if rounding:
        dtype, zero = x.dtype, int(integers(rng, (), x.dtype))
        rest = [zero, np.iinfo(dtype).min - zero, np.iinfo(dtype).max - zero]
        for m in [scales, *[np.full(channels, alpha, "f")] * bool(alpha)]:
            parameters = getattr(
                integer_oracle, f"{rounding}_parameters", lambda m: [np.float32(m).view("i4")]
            )
            rest += list(np.transpose([parameters(float(value)) for value in m]))
        one = np.vectorize(integer_oracle.requantize, excluded={4, 5, 6, "alpha"})
        sums = one(sums, 1, scales, 1, zero, rounding, dtype, alpha=alpha)
    is_symmetric = bool((w_zero == 128 * (w.dtype == np.uint8)).all())
    epilogue = Requantization(rounding or "onnx", bool(rounding), bool(alpha), is_symmetric)
    dtypes = {"operand_dtypes": (x.dtype, w.dtype), "dtype": np.dtype(np.int8), "out_dtype": dtype}
    problem = replace(task.problem, **dtypes, epilogue=epilogue)
    per_channel = [
        np.broadcast_to(a, channels).astype(np.int32) for a in (w_zero.ravel(), bias, *rest)
    ]
    arrays = task.stored(name, x), task.stored("w", w), np.int32(x_zero), *per_channel
    recipes = native_recipes(problem, cpu)
    assert recipes[0].schedule.simd.pack == (4 if cpu.sums_bytes and is_symmetric else 2)
    for recipe in recipes:
        operands = [np.asarray(array) for array in recipe.operands(*arrays)]
        for tiled, at_end in [(recipe, True), (with_random_tile(rng, recipe), False)]:
            result = run_program(tiled.program(), problem.shapes[2], dtype, operands, at_end)
            assert_array_equal(np.moveaxis(result, axis, -1), sums)


def zero_points(task, value):
    case, groups = task.case, task.case.options["groups"]
    made = (len(case.w) // groups, 1) if task.op == "conv" else (1, case.w.shape[1])
    return np.broadcast_to(value, (groups, *made, *[1] * len(case.size))).astype(int)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_random_layers(seed):
    rng = np.random.default_rng(seed)
    task = Task(random_layer(rng), str(rng.choice(["conv", "data_grad"])))
    data = task.case.x if task.op == "conv" else task.case.y
    x, w = (integers(rng, a.shape, rng.choice(["int8", "uint8"])) for a in (data, task.case.w))
    w_zero = zero_points(task, 128 * (w.dtype == np.uint8))
    if rng.random() < 0.3:
        w_zero = integers(rng, w_zero.shape, w.dtype).astype(int)
    is_small = np.prod(task.problem.shapes[2]) < 20_000  # The oracle rounds one value at a time.
    rounding = rng.choice([None, "onnx", "onnx", "glow", "tflite"]) if is_small else None
    alpha = 0.25 + 2**-9 if rounding and rng.random() < 0.3 else None
    check(
        rng,
        task,
        CPUS[seed % 6],
        x,
        int(integers(rng, (), x.dtype)),
        w,
        w_zero,
        rounding and str(rounding),
        alpha,
    )


@every_cpu
@pytest.mark.parametrize("rounding", [None, "onnx", "glow", "tflite"])
def test_extremes_on_long_sums(rng, cpu, rounding):
    values = [np.int8(-128), np.int8(127), np.uint8(255)]
    for a, b in itertools.product(values, repeat=2):
        task = Task(layer(rng, (1, 1000, 5), (3, 1000, 3), padding=1, last=True), "conv")
        x, w = np.full(task.case.x.shape, a), np.full(task.case.w.shape, b)
        far = np.iinfo(a.dtype).max if a < 0 else np.iinfo(a.dtype).min
        check(rng, task, cpu, x, far, w, zero_points(task, 0), rounding)


@pytest.mark.parametrize("op", [quant.conv, quant.conv_transpose])
@pytest.mark.parametrize("rounding", ["onnx", "glow", "tflite"])
def test_the_public_ops_are_native_and_equal_xlas(rng, op, rounding):
    x, bias = (
        quant.QArray(integers(rng, (2, 8, 9, 7), "uint8"), 0.02, 9),
        np.int32([INT32.max, INT32.min, *range(6)]),
    )
    options = {
        "stride": 2,
        "padding": 1,
        "out_scale": 0.3,
        "rounding": rounding,
        "activation": jconv.LeakyRelu(0.1),
    }
    for zero in (0, 5):
        w = quant.QArray(integers(rng, (8, 8, 3, 3), "int8"), 0.01, zero)
        jax.clear_caches()
        with recorded_plans() as plans:
            native = op(x, w, bias, **options)
        with jconv.options(native=False):
            assert_array_equal(native.values, op(x, w, bias, **options).values)
        assert {plan.backend for _, plan in plans} == {"native"}
