"""Seeded programs on four devices, for test_halos.py: KIND FIRST_SEED END_SEED."""

import re
import sys
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jconv
from jconv import quant

MESH_SHAPES = {"a": 4}, {"a": 2, "b": 2}


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def ints(rng, low, high, count):
    return tuple(rng.integers(low, high, count).tolist())


def image(rng, channels=8):
    """With channels last or first; its spatial axes, and their number."""
    rank, is_last = int(rng.integers(1, 4)), bool(rng.integers(2))
    size = ints(rng, 7, (90, 30, 15)[rank - 1], rank)
    size = [n + -n % 8 for n in size] if rng.integers(2) else size
    x = normal(rng, int(rng.integers(1, 4)), channels, *size)
    return (np.moveaxis(x, 1, -1) if is_last else x), is_last, rank


def lax_convolution(rng):
    x, is_last, rank = image(rng)
    groups, space = int(rng.choice([1, 1, 2, 8])), "DHW"[-rank:]
    layout = f"N{space}C" if is_last else f"NC{space}"
    steps = [ints(rng, 1, 4, rank), (1,) * rank]
    stride, spread = steps[:: rng.choice([1, 1, -1])]
    is_same = spread == (1,) * rank and rng.integers(2)
    conv = partial(
        lax.conv_general_dilated,
        window_strides=stride,
        padding="SAME" if is_same else [ints(rng, 0, 4, 2) for _ in range(rank)],
        lhs_dilation=spread,
        rhs_dilation=ints(rng, 1, 3, rank),
        dimension_numbers=(layout, f"OI{space}", layout),
        feature_group_count=groups,
    )

    def layer(x, w):
        y = conv(x, w)
        return jnp.tanh(y + 0.5 * conv(x, w[::-1]))  # With an operand for each cell.

    return layer, x, normal(rng, 8, 8 // groups, *ints(rng, 1, 5, rank)) / 8, is_last


def lax_pooling(rng):
    x, is_last, rank = image(rng)

    def on_all_axes(values, neutral):
        return (neutral, *values, neutral) if is_last else (neutral, neutral, *values)

    window, stride = (on_all_axes(ints(rng, low, 5, rank), 1) for low in (2, 1))
    padding = on_all_axes([ints(rng, 0, 2, 2) for _ in range(rank)], (0, 0))
    start, combine = [(-np.inf, lax.max), (0.0, lax.add)][rng.integers(2)]
    return (
        lambda x, w: lax.reduce_window(x * w, start, combine, window, stride, padding),
        x,
        np.float32(1.5),
        is_last,
    )


def lax_resizing(rng):
    x, is_last, rank = image(rng)
    size, method = ints(rng, 4, 32, rank), str(rng.choice(["nearest", "linear", "cubic"]))
    shape = (len(x), *size, 8) if is_last else (len(x), 8, *size)
    return lambda x, w: jax.image.resize(x * w, shape, method), x, np.float32(1.5), is_last


def own_op(rng):
    x, is_last, rank = image(rng)
    w, stride = normal(rng, 8, 8, *[3] * rank) / 8, ints(rng, 1, 4, rank)
    window = {"stride": stride, "padding": 1, "channels_last": is_last}
    pooling = window | {"kernel_size": 3, "ceil_mode": bool(rng.integers(2))}
    size, bias = ints(rng, 4, 32, rank), normal(rng, 8)

    def int8(x, w):
        arrays = quant.quantize(x, 0.05, 3), quant.quantize(w, 0.01, 0)
        return x.sum() + quant.conv(*arrays, **window, out_scale=0.1).dequantize()

    ops = [
        lambda x, w: jconv.conv(x, w, bias, **window, activation="silu"),
        lambda x, w: jconv.conv_transpose(x, w, bias, **window),
        lambda x, w: jconv.avg_pool(x, **pooling, count_include_pad=False),
        lambda x, w: jconv.max_pool(jnp.where(x > 1, x, -np.inf), **pooling).clip(-1),
        lambda x, w: jconv.interpolate(x, size, mode="linear", channels_last=is_last),
        lambda x, w: jconv.conv(x, w, **window, padding_mode="reflect"),
        lambda x, w: jconv.conv(x, w, **window, padding_mode="circular"),
        int8,
    ]
    return ops[rng.integers(len(ops))], x, w, is_last


def check(kind, seed):
    """An array inside a program may be sharded unevenly, unlike an argument."""
    rng = np.random.default_rng(seed)
    function, x, w, is_last = kind(rng)
    shape = MESH_SHAPES[rng.integers(2)]
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), [*shape.values()]), tuple(shape))
    space, spec = range(2 - is_last, x.ndim - is_last), [()] * x.ndim
    for n, name in enumerate(rng.permutation([*shape]).tolist()):
        spec[rng.choice(range(x.ndim) if n or seed % 5 == 0 else space)] += (name,)
    sharding = jax.NamedSharding(mesh, jax.P(*(names or None for names in spec)))

    def step(x, w, is_sharded=True):
        def place(array):
            return lax.with_sharding_constraint(array, sharding) if is_sharded else array

        y, pullback = jax.vjp(function, place(x), w)
        dx, dw = pullback(jnp.cos(y))
        # Uneven results would be gathered, so each is reduced to sums with random signs.
        return [(a * normal(np.random.default_rng(0), *a.shape)).sum() for a in (y, place(dx))], dw

    with jconv.options(native=False):
        whole = jax.jit(partial(step, is_sharded=False))(x, w)
        plain = ""
        with suppress(jax.errors.JaxRuntimeError):  # XLA fails on a few dilated, uneven shards.
            plain = jax.jit(step).lower(x, w).compile().as_text()
    compiled = jax.jit(jconv.accelerate(step)).lower(x, w).compile()
    for found, expected in zip(*map(jax.tree.leaves, (compiled(x, w), whole)), strict=True):
        scale = max(np.sqrt(x.size), np.abs(expected).max())
        np.testing.assert_allclose(found, expected, 0, 1e-4 * scale)
    text = compiled.as_text()
    gathers = [len(re.findall(r" all-(?:gather|to-all)\(", one)) for one in (text, plain)]
    assert gathers[0] <= gathers[1], (gathers, x.shape, spec)
    return "jconv_native" in text and "collective-permute" in text


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    kind, exchanges = globals()[sys.argv[1]], 0
    for seed in range(*map(int, sys.argv[2:])):
        print("seed", seed, file=sys.stderr)
        exchanges += check(kind, seed)
    print(exchanges)
