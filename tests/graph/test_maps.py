"""Norms, activations and their gradients run as maps, however they are spelled."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, normal
from compiled import compiled_text
from flax import linen
from harness import needs_native
from jax import lax

import jconv

pytestmark = needs_native
SHAPE = 4, 24, 24, 32


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def training(function):
    """Of the function between two convolutions."""

    def step(x, w, *parameters):
        y, pullback = jax.vjp(lambda w, *p: conv(function(conv(x, w), *p), w), w, *parameters)
        return y, pullback(x)

    return step


@pytest.fixture
def arrays(rng):
    return normal(rng, *SHAPE), normal(rng, 1, 1, 32, 32) / 5, *normal(rng, 2, 1, 1, 1, 32)


def maps(function, *arrays):
    return [r for r in jconv.explain(jconv.accelerate(function), *arrays) if r.op == "elementwise"]


def large_work_of_xla(function, *arrays):
    """The lines of the lowered program in which XLA computes with a whole activation."""
    text = jax.jit(jconv.accelerate(function)).lower(*arrays).as_text()
    whole = f"<{'x'.join(map(str, SHAPE))}x"
    moves = ("custom_call", "reshape", "func.func", "return", " call @")
    return [
        line for line in text.splitlines() if whole in line and not any(m in line for m in moves)
    ]


def of_flax(layer):
    def norm(x, scale, shift):
        variables = layer.init(jax.random.key(0), x)
        given = {"scale": scale.ravel(), "bias": shift.ravel()}
        params = {name: given[name] for name in variables["params"]}
        return layer.apply({**variables, "params": params}, x, mutable=True)[0]

    return norm


def in_two_passes(x, scale, shift):
    return (x - x.mean((0, 1, 2), keepdims=True)) / x.std((0, 1, 2), keepdims=True) * scale + shift


def per_example(x, scale, shift):
    def norm(x):
        gain, offset = (jnp.broadcast_to(a.ravel(), x.shape) for a in (scale, shift))
        return jax.nn.standardize(x, (0, 1)) * gain + offset

    return jax.vmap(norm)(x)


NORMS = {
    "batch": of_flax(linen.BatchNorm(False)),
    "group": of_flax(linen.GroupNorm(8)),
    "layer": of_flax(linen.LayerNorm()),
    "instance": of_flax(linen.InstanceNorm()),
    "rms": of_flax(linen.RMSNorm()),
    "in two passes": in_two_passes,
    "under vmap": per_example,
    "excitation": lambda x, a, b: x * jax.nn.sigmoid(x.mean((1, 2), keepdims=True) * a + b),
}
NAMED = "silu", "gelu", "hard_swish", "tanh", "sigmoid", "mish", "elu", "relu6"
ACTIVATIONS = {
    **{name: getattr(jax.nn, name) for name in NAMED},
    "exact gelu": partial(jax.nn.gelu, approximate=False),
    "snake": lambda y: y + jnp.sin(2 * y) ** 2 / 2,
    "log": lambda y: jnp.log(1 + y * y) * (y > 0),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_and_its_gradient(arrays, name):
    step = training(lambda *a: jax.nn.silu(NORMS[name](*a)))
    assert_close(jconv.accelerate(step)(*arrays), jax.jit(step)(*arrays), 1e-4)
    assert len(maps(step, *arrays)) <= (6 if name == "in two passes" else 4)
    assert not large_work_of_xla(step, *arrays)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_and_its_derivative(arrays, name):
    def layer(y, scale, shift):
        return ACTIVATIONS[name](y * scale + shift)

    step = training(layer)
    assert_close(jconv.accelerate(step)(*arrays), jax.jit(step)(*arrays), 1e-4)
    assert not large_work_of_xla(step, *arrays)
    served = jconv.accelerate(lambda x, w, *p: layer(conv(x, w), *p))
    assert_close(served(*arrays), layer(conv(*arrays[:2]), *arrays[2:]))
    assert len(jconv.explain(served, *arrays)) == 1 and not large_work_of_xla(served, *arrays)


def beside_a_convolution(function):
    return lambda *arrays: (function(*arrays), lax.conv(*[jnp.ones((1, 1, 4))] * 2, (1,), "SAME"))


@pytest.mark.parametrize(
    ("shape", "axis"), [((1 << 20, 8), 0), ((8, 1 << 20), 1), ((16, 256, 256, 3), (0, 1, 2))]
)
def test_statistics_are_as_close_as_those_of_xla(rng, shape, axis):
    def moments(x):
        mean = x.mean(axis, keepdims=True)
        return mean, (x * x).mean(axis, keepdims=True), jnp.square(x - mean).mean(axis)

    x, function = 1000 + rng.standard_normal(shape, np.float32), beside_a_convolution(moments)
    wide = x.astype(float)
    exact = wide.mean(axis), (wide * wide).mean(axis), wide.var(axis)
    ours, plain = (line(function)(x)[0] for line in (jconv.accelerate, jax.jit))
    for a, b, truth in zip(ours, plain, exact, strict=True):
        error, allowed = (np.linalg.norm(np.ravel(v) - truth) for v in (a, b))
        assert error <= 2 * allowed
    assert len(maps(function, x)) == 2


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bits_round_no_earlier_than_the_program(arrays, dtype):
    def layer(y, scale, shift):
        y = NORMS["batch"](y.astype("float32"), scale, shift).astype(y.dtype)
        return jnp.maximum(jnp.tanh(y) * 1.37, 0.1)  # Its derivative compares it with its input.

    step, narrow = training(layer), [*(a.astype(dtype) for a in arrays[:2]), *arrays[2:]]
    exact = jax.jit(step)(*(a.astype("float32") for a in narrow))
    ours, plain = jconv.accelerate(step)(*narrow), step(*narrow)  # One op at a time.
    for a, b, truth in zip(*map(jax.tree.leaves, (ours, plain, exact)), strict=True):
        error, allowed = (np.linalg.norm(np.ravel(v.astype("float32") - truth)) for v in (a, b))
        assert a.dtype == b.dtype and error <= 1.5 * allowed
    assert not large_work_of_xla(step, *narrow)


def test_a_rounding_that_the_program_asks_for(arrays):
    def function(x):
        return jnp.abs(x - x.astype(jnp.bfloat16).astype(x.dtype)).sum((0, 1, 2))

    x, beside = np.asarray(arrays[0]), beside_a_convolution(function)
    expected = abs(x - x.astype(jnp.bfloat16).astype(float)).sum((0, 1, 2))
    assert_close(jconv.accelerate(beside)(x)[0], expected)
    assert maps(beside, x)


def test_the_bits_of_floats(arrays):
    def function(x, mask):
        bits = lax.bitcast_convert_type(x, "int32") & mask
        head = lax.bitcast_convert_type(bits & -4096, "float32")
        return bits, (
            jnp.sign(head) * jnp.exp(head) * jnp.tanh(head) * lax.clamp(-1.0, head, 1.0)
        ).sum((0, 1, 2))

    operands = arrays[0], np.full((1, 1, 1, 32), -2, np.int32)
    ((bits, sums), _), expected = (
        jconv.accelerate(beside_a_convolution(function))(*operands),
        function(*operands),
    )
    np.testing.assert_array_equal(bits, expected[0])
    assert_close(sums, expected[1])
    assert not large_work_of_xla(beside_a_convolution(function), *operands)


def test_masks_come_in_and_go_out(arrays, rng):
    def function(x, kept, scale, shift):
        y = jnp.where(kept, jax.nn.silu(NORMS["batch"](x, scale, shift)), 0)
        return y, kept & (x > 0.5)

    operands = arrays[0], rng.random(SHAPE) < 0.5, *arrays[2:]
    beside = beside_a_convolution(function)
    (y, mask), _ = jconv.accelerate(beside)(*operands)
    assert_close(y, function(*operands)[0])
    np.testing.assert_array_equal(mask, function(*operands)[1])
    assert not large_work_of_xla(beside, *operands)


def test_work_that_no_single_map_can_hold(rng):
    def function(x, *shifts):
        for shift in shifts:
            x = jnp.tanh(x + shift)
        rows, columns = (x.reshape(n, -1) * x[:n, :1] for n in (6, 4))
        return (rows.ravel() * columns.ravel()).sum()

    arrays, beside = (
        (normal(rng, 96, 200), *normal(rng, 70, 1, 200)),
        beside_a_convolution(function),
    )
    assert_close(jconv.accelerate(beside)(*arrays)[0], function(*arrays), 1e-4)
    assert 3 < len(maps(beside, *arrays)) < 20


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 0.9 * x + x * x / (1 + jnp.sqrt(abs(x))),
        lambda x: jnp.exp(x[0, :4, :4]).sum(),
        lambda x: jnp.exp(x.ravel()[:3000, None] - x.ravel()[None, :3000]).sum(0),
        jax.nn.softmax,
    ],
    ids=["plain arithmetic", "small arrays", "an array that XLA never holds", "softmax"],
)
def test_what_stays_with_xla(arrays, function):
    assert not maps(beside_a_convolution(function), arrays[0])


def test_only_what_is_marked_and_native(arrays):
    step = training(NORMS["batch"])
    with jconv.options(native=False):
        assert not maps(step, *arrays)
    records = jconv.explain(
        lambda x, w: jnp.exp(x).sum(0) + jconv.accelerate(conv)(x, w)[0], *arrays[:2]
    )
    assert [record.op for record in records] == ["conv"]


@pytest.mark.parametrize("is_manual", [False, True])
def test_statistics_of_a_sharded_batch_are_global(arrays, is_manual):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "a")
    step = training(of_flax(linen.BatchNorm(False, axis_name="a" if is_manual else None)))
    if is_manual:
        specs = (jax.P("a"), *[jax.P()] * 3), (jax.P("a"), jax.P())
        step = jax.shard_map(step, mesh=mesh, in_specs=specs[0], out_specs=specs[1])
    sharded = jax.device_put(arrays[0], jax.NamedSharding(mesh, jax.P("a"))), *arrays[1:]
    expected = training(NORMS["batch"])(*arrays)
    assert_close(jconv.accelerate(step)(*sharded), expected, 1e-4)
    text = compiled_text(jconv.accelerate(step), *sharded)
    assert "all-gather" not in text and text.count('target="jconv_native') == 5 + 4 * is_manual


def test_a_step_needs_no_more_temporary_memory(arrays):
    def model(y, scale, shift):
        for _ in range(4):
            y = y + jax.nn.silu(NORMS["batch"](conv(y, arrays[1]), scale, shift))
        return y

    ours, plain = (
        jax.jit(line(training(model))).lower(*arrays).compile().memory_analysis().temp_size_in_bytes
        for line in (jconv.accelerate, lambda step: step)
    )
    assert ours <= plain


@pytest.mark.parametrize(
    ("spec", "shapes", "op"),
    [
        ("bhk,kn->bhn", [(2, 64, 96), (96, 64)], "conv"),
        ("bhk,nk->bhn", [(2, 64, 96), (64, 96)], "conv"),
        ("nk,bhk->bhn", [(64, 96), (2, 64, 96)], "conv"),
        ("bhk,bhn->kn", [(2, 64, 96), (2, 64, 64)], "conv_grad_weight"),
        ("bhk,bhn->nk", [(2, 64, 96), (2, 64, 64)], "conv_grad_weight"),
        ("bhk,hbn->kn", [(2, 64, 96), (64, 2, 64)], None),
        ("bhk,bkn->bhn", [(2, 64, 96), (2, 96, 64)], None),
        ("bk,kn->bn", [(1, 2048), (2048, 1000)], None),
    ],
)
def test_a_dense_layer_is_taken_where_a_kernel_wins(rng, spec, shapes, op):
    function = jconv.accelerate(beside_a_convolution(partial(jnp.einsum, spec)))
    arrays = [normal(rng, *shape) for shape in shapes]
    assert_close(function(*arrays)[0], np.einsum(spec, *(np.asarray(a, float) for a in arrays)))
    assert [r.op for r in jconv.explain(function, *arrays) if r.flops > 1000] == [op] * bool(op)


@pytest.mark.parametrize(
    ("window", "stride", "padding"), [(2, 2, "VALID"), (3, 2, "SAME"), (2, 3, "SAME")]
)
def test_the_gradient_of_a_strided_mean_is_not_padded(arrays, window, stride, padding):
    pool = partial(
        linen.avg_pool, window_shape=(window,) * 2, strides=(stride,) * 2, padding=padding
    )
    gradient = jax.grad(lambda x: jnp.sin(pool(x)).sum())
    assert_close(jconv.accelerate(gradient)(arrays[0]), gradient(arrays[0]))
    assert "stablehlo.pad" not in jconv.accelerate(gradient).lower(arrays[0]).as_text()
