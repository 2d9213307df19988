"""`accelerate` gives the results of plain lax, and fuses what it says."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, normal
from compiled import compiled_text, lax_ops
from harness import needs_native
from jax import lax
from transformations import TRANSFORMS

import jconv

pytestmark = needs_native
NUMBERS = ("NHWC", "HWIO", "NHWC")


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NUMBERS)


def per_channel(w, n=0):
    return w[0, n, 0][None, None, None]


def block(x, w):
    return jax.nn.relu(conv(x, w) * per_channel(w) + per_channel(w, 1) + x)


def max_pool(x, padding="SAME"):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


@pytest.fixture
def arrays(rng):
    return normal(rng, 2, 6, 5, 4), normal(rng, 3, 3, 4, 4) / 3


@pytest.fixture
def wide_arrays(rng):
    """Large enough to repay a call in a loop."""
    return normal(rng, 2, 6, 5, 16), normal(rng, 3, 3, 16, 16) / 12


def reasons(function, *arrays):
    return [
        record.reason.split(";")[0] for record in jconv.explain(jconv.accelerate(function), *arrays)
    ]


def check(function, *arrays, tolerance=2e-5):
    """Forward, and with `accelerate` on either side of the gradient."""
    grad = TRANSFORMS["grad"]
    assert_close(jconv.accelerate(function)(*arrays), jax.jit(function)(*arrays), tolerance)
    expected = jax.jit(grad(function))(*arrays)
    for step in (grad(jconv.accelerate(function)), jconv.accelerate(grad(function))):
        assert_close(jax.jit(step)(*arrays), expected, 5 * tolerance)
        assert "convolution" not in lax_ops(step, *arrays)


ACTIVATIONS = [
    ("relu", jax.nn.relu),
    ("relu", lambda y: jnp.maximum(y, 0)),
    ("relu6", jax.nn.relu6),
    ("relu6", lambda y: jnp.clip(y, 0, 6)),
    ("leaky_relu", partial(jax.nn.leaky_relu, negative_slope=0.2)),
    ("silu", jax.nn.silu),
    ("gelu", jax.nn.gelu),
    ("gelu", partial(jax.nn.gelu, approximate=False)),
    ("gelu", lambda y: y * (1 + lax.erf(y / 2**0.5)) / 2),
    ("hard_swish", jax.nn.hard_swish),
    ("tanh", jnp.tanh),
]


@pytest.mark.parametrize(("name", "activation"), ACTIVATIONS)
def test_it_fuses_batch_norm_residual_and_activation(arrays, name, activation):
    def layer(x, w):
        y = (conv(x, w) - per_channel(w)) * lax.rsqrt(1 + per_channel(w, 1) ** 2)
        return activation(x + (y + per_channel(w, 2)))

    assert reasons(layer, *arrays) == [f"fused shift, scale, bias, residual, {name}"]
    check(layer, *arrays)


def test_a_fused_layer_is_one_call(arrays):
    def layer(x, w, bias):
        return jax.nn.gelu(conv(x, w) + bias.reshape(1, 1, 1, 4) + x)

    text = compiled_text(jconv.accelerate(layer), *arrays, np.ones(4, np.float32))
    assert text.count("custom-call(") == 1 and "fusion(" not in text


@pytest.mark.parametrize(
    ("tail", "fused"),
    [
        (lambda y, x, b: jnp.concatenate([y, jax.nn.relu(y + b)]), None),
        (lambda y, x, b: jnp.concatenate([z := y + b, jax.nn.relu(z)]), "bias"),
        (lambda y, x, b: (z := jax.nn.relu(y + b)) * z.mean(), "bias, relu"),
        (lambda y, x, b: jax.nn.relu(z := y + b) + jnp.flip(z, 1), "bias"),
        (lambda y, x, b: jax.nn.relu(z := y + b) + jnp.flip(z > 1, 1), "bias, relu"),
        (lambda y, x, b: jax.nn.relu(z := y + b) + jnp.flip(z > -1, 1), "bias"),
        (lambda y, x, b: y * x[:, :1, :1], None),
        (lambda y, x, b: y + x[:1, :4, :1, :1].reshape(1, 1, 4, 1)[:, :, :1], "bias"),
        (lambda y, x, b: y[None] * jnp.stack([b, 2 * b]), None),
        (lambda y, x, b: y.reshape(2, 30, 4) + b[0], "bias"),
        (lambda y, x, b: y.reshape(2, 4, 30) + b.reshape(1, 4, 1), None),
        (lambda y, x, b: y.reshape(-1) + x.reshape(-1), "residual"),
        (lambda y, x, b: jnp.where(x > 0, y, 0), "mask"),
        (lambda y, x, b: jnp.where(y > b, y, b), "mask"),
        (lambda y, x, b: lax.stop_gradient(y + b) * y, None),
        (lambda y, x, b: (y + b).astype(np.int32) + y, None),
    ],
)
def test_only_what_is_safe_is_fused(arrays, tail, fused):
    def layer(x, w):
        return tail(conv(x, w), x, per_channel(w))

    (reason,) = reasons(layer, *arrays)
    assert reason == f"fused {fused}" if fused else "fused" not in reason
    check(layer, *arrays)
    with jconv.options(native=False):
        assert_close(jconv.accelerate(layer)(*arrays), layer(*arrays))


def test_two_branches_and_a_call_by_hand(arrays):
    def layer(x, w):
        y = jconv.conv(x, w, w[1, 1, 1], padding=1, channels_last=True, weight_layout="KIO")
        return jax.nn.relu(y + (conv(x * x, w) + per_channel(w)))

    assert reasons(layer, *arrays) == ["fused bias", "fused bias, residual, relu"]
    check(layer, *arrays)


def test_a_relu_stays_fused_in_training(arrays):
    def layers(x, w):
        return conv(jax.nn.relu6(conv(x, w) + per_channel(w)), w).sum()

    outside = [r.reason for r in jconv.explain(jax.grad(jconv.accelerate(layers), 1), *arrays)]
    assert outside[0].startswith("fused bias, relu6")
    assert {"fused bias, relu6", "fused mask"} <= set(reasons(jax.grad(layers, 1), *arrays))


@pytest.mark.parametrize("has_own_derivative", [False, True])
def test_rounding_that_was_asked_for_stays(arrays, has_own_derivative):
    def rounded(y):
        return y.astype(jnp.float16).astype(np.float32)

    straight_through = jax.custom_jvp(rounded)
    straight_through.defjvp(lambda primals, tangents: (rounded(*primals), *tangents))

    def layer(x, w):
        return (straight_through if has_own_derivative else rounded)(conv(x, w) + 1)

    y = np.asarray(jconv.accelerate(layer)(*arrays))
    np.testing.assert_array_equal(y, y.astype(np.float16))


def test_a_reversed_kernel_on_a_padded_signal_stays_causal(rng):
    @jconv.accelerate
    def layer(x, w):
        return lax.conv(x, jnp.flip(w, 2), (1,), "VALID")

    x, w = normal(rng, 1, 64, 500), normal(rng, 64, 64, 5)
    changed = np.concatenate([x[..., :301], -x[..., 301:]], -1)
    np.testing.assert_array_equal(layer(x, w)[..., :297], layer(changed, w)[..., :297])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_other_dtypes(arrays, dtype):
    with jax.enable_x64(dtype == np.float64):
        x, w = (jnp.asarray(array, dtype) for array in arrays)
        y = jconv.accelerate(block)(x, w)
        assert y.dtype == dtype and reasons(block, x, w) == ["fused scale, bias, residual, relu"]
        check(block, x, w, tolerance=8 * float(jnp.finfo(dtype).eps) + 1e-13)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_inside_and_outside_a_transformation(arrays, name):
    def model(x, w):
        return max_pool(block(x, w))

    transform = TRANSFORMS[name]
    expected = jax.jit(transform(model))(*arrays)
    assert_close(transform(jconv.accelerate(model))(*arrays), expected, 5e-5)
    assert_close(jconv.accelerate(transform(model))(*arrays), expected, 5e-5)


def test_a_fused_linear_layer_transposes(arrays):
    x, w = arrays

    def linear(x):
        return conv(x, w) * per_channel(w) + x

    assert_close(*(jax.linear_transpose(f, x)(x) for f in (jconv.accelerate(linear), linear)))


@jax.custom_vjp
def with_own_vjp(x, w):
    return block(x, w)


with_own_vjp.defvjp(lambda x, w: (block(x, w), w), lambda w, dy: (conv(dy, w), 3 * w))
with_own_jvp = jax.custom_jvp(block)
with_own_jvp.defjvp(lambda args, tangents: (block(*args), 2 * conv(tangents[0], args[1])))
steep = jax.custom_vjp(lambda y: jnp.maximum(y, 0))
steep.defvjp(lambda y: (jnp.maximum(y, 0), None), lambda _, dy: (7 * dy,))


def sharded(x, w):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "a")
    return jax.shard_map(block, mesh=mesh, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))(
        x, w
    )


@pytest.mark.parametrize(
    "model",
    [
        lambda x, w: jax.jit(block)(jax.jit(block)(x, w), w),
        lambda x, w: lax.scan(lambda x, w: (block(x, w), None), x, jnp.stack([w, -w]))[0],
        lambda x, w: lax.cond(x.sum() > 0, block, conv, x, w),
        lambda x, w: jax.checkpoint(block)(x, w),
        lambda x, w: steep(conv(x, w) + per_channel(w)),
        with_own_vjp,
        with_own_jvp,
        sharded,
    ],
    ids=["jit", "scan", "cond", "checkpoint", "activation", "vjp", "jvp", "shard_map"],
)
def test_it_reaches_inside(wide_arrays, model):
    arrays = wide_arrays
    assert any(reason.startswith("fused") for reason in reasons(model, *arrays))
    check(model, *arrays)


def test_it_reaches_inside_a_while_loop(wide_arrays):
    def model(x, w):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, block(s[1], w)), (0, x))[1]

    # The last step stays with XLA, which can then update the loop's state in place.
    assert reasons(model, *wide_arrays) == ["fused scale, bias, residual"]
    assert_close(jconv.accelerate(model)(*wide_arrays), model(*wide_arrays))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(arrays, axis_type):
    def model(x, w):
        return max_pool(block(x, w))

    mesh = jax.sharding.Mesh(jax.devices()[:2], "a", axis_types=(axis_type,))
    step = jax.value_and_grad(lambda x, w: jconv.accelerate(model)(x, w).sum(), (0, 1))
    expected = jax.value_and_grad(lambda x, w: model(x, w).sum(), (0, 1))(*arrays)
    with jax.set_mesh(mesh):
        x, w = jax.device_put(arrays[0], jax.P("a")), jax.device_put(arrays[1], jax.P())
        assert_close(jax.jit(step)(x, w), expected, 5e-5)
        assert "all-gather" not in compiled_text(step, x, w)


def test_other_arguments_and_results_pass_through(arrays):
    traces = []

    @jconv.accelerate
    def model(x, w, repeats, *, activation, name):
        """Two layers."""
        traces.append(repeats)
        for _ in range(repeats):
            x = activation(conv(x, w))
        return {"y": x, "name": name, "repeats": repeats, "nothing": None}

    for repeats in (1, 1, 2, 1, True):
        result = model(*arrays, repeats, activation=jnp.sin, name="a")
        assert result["name"] == "a" and result["repeats"] is repeats and result["nothing"] is None
    assert list(map(repr, traces)) == ["1", "2", "True"] and model.__doc__ == "Two layers."
    assert_close(result["y"], jnp.sin(conv(*arrays)))
    names = set()
    for name in "aab":
        names.add(name)
        assert model(*arrays, np.int64(0), activation=None, name=names)["name"] == names
    assert len(traces) == 5
    with pytest.raises(TypeError, match=r"jconv\.accelerate: fn must be a function"):
        jconv.accelerate(3)


def test_closures_keys_and_effects(arrays):
    (x, w), seen = arrays, []

    def loss(w):
        def model(x, key):
            y = block(x, w)
            jax.debug.callback(seen.append, y.sum())
            return y * jax.random.normal(key)

        return wrap(model)(x, jax.random.key(0)).sum()

    results = []
    for wrap in (jax.jit, jconv.accelerate):  # noqa: B007 (read by loss)
        results.append(jax.grad(loss)(w))
    jax.effects_barrier()
    assert_close(*results, 5e-5)
    assert_close(*seen)


def test_it_passes_jaxs_own_checks(arrays):
    def model(x, w):
        return lax.scan(lambda x, _: (block(x, w), None), x, length=2)[0].sum()

    with jax.enable_checks(True), jax.checking_leaks():
        assert_close(*(jax.grad(f, 1)(*arrays) for f in (jconv.accelerate(model), model)), 1e-4)


def test_options_around_it_and_inside_it(arrays):
    def model(x, w):
        with jconv.options(algorithm="matmul"):
            x = lax.scan(lambda x, _: (conv(x, w), None), x, length=2)[0]
        return conv(x, w)

    with jconv.options(algorithm="lax"):
        records = jconv.explain(jconv.accelerate(model), *arrays)
    assert [record.algorithm for record in records] == ["matmul", "lax"]


def test_explain_says_what_was_left(arrays):
    def model(x, w):
        x = -lax.reduce_window(x, np.inf, lax.min, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
        return lax.conv_general_dilated(x, w, (2, 2), [(0, 0)] * 2, (3, 3), None, NUMBERS)

    assert reasons(model, *arrays) == [
        "left to lax, as it is neither a sum nor a maximum",
        "left to lax, as it has both strides and input dilation",
    ]
    np.testing.assert_array_equal(jconv.accelerate(model)(*arrays), jax.jit(model)(*arrays))


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_pooling_has_the_results_of_lax_even_for_ties_and_nans(seed, native):
    rng = np.random.default_rng(seed)
    rank, lead = 1 + seed % 3, int(rng.integers(3))
    shape = (*rng.integers(1, 4, lead), *rng.integers(4, 9, rank), *[16, 3][seed % 2 :][: seed % 4])
    x = rng.choice([0, 0, 1, 2, 3, -np.inf, np.nan], shape).astype(np.float32)

    def on_all_axes(values, neutral):
        return [neutral] * lead + values + [neutral] * (x.ndim - lead - rank)

    kernel, stride = (on_all_axes(rng.integers(low, 4, rank).tolist(), 1) for low in (2, 1))
    padding = on_all_axes([tuple(pair) for pair in rng.integers(0, 4, (rank, 2)).tolist()], (0, 0))

    def step(pool, x):
        y, pullback = jax.vjp(pool, x)
        return y, pullback(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 7)

    for start, combine in [(-np.inf, lax.max), (0.0, lax.add)]:
        pool = partial(lax.reduce_window, init_value=start, computation=combine)
        pool = partial(pool, window_dimensions=kernel, window_strides=stride, padding=padding)
        expected = step(pool, x)
        with jconv.options(native=native):
            for actual in (step(jconv.accelerate(pool), x), jconv.accelerate(step)(pool, x)):
                jax.tree.map(np.testing.assert_array_equal, actual, expected)
            assert "pool" in jconv.explain(jconv.accelerate(pool), x)[0].op


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: jnp.convolve(x.ravel(), w.ravel()[:9], "same"),
        lambda x, w: jnp.correlate(x.ravel(), w.ravel(), "full"),
        lambda x, w: jax.scipy.signal.convolve2d(x[0, ..., 0], w[..., 0, 0]),
        lambda x, w: jax.scipy.signal.correlate(x[0], w[0], "valid"),
    ],
)
def test_numpy_and_scipy_functions(arrays, function):
    check(function, *arrays)
