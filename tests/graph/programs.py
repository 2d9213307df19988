"""Seeded random programs in plain JAX. Each step makes a value that later steps may read."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jconv


def pick(rng, options):
    return options[rng.integers(len(options))]


@jax.custom_vjp
def reverse_gradient(y, scale):
    """Only its backward rule reads the scale."""
    return y


reverse_gradient.defvjp(lambda y, scale: (y, scale), lambda scale, dy: (-scale * dy, None))
steep = jax.custom_jvp(jax.nn.relu)
steep.defjvp(lambda y, dy: (jax.nn.relu(*y), 3 * dy[0] * jnp.cos(*y)))

ACTIVATIONS = [
    *(jax.nn.relu, jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, jax.nn.silu, jax.nn.gelu),
    *(jax.nn.hard_swish, jax.nn.elu, jnp.tanh, jnp.abs, jnp.negative, jnp.sin, steep),
    *(jax.nn.mish, jax.nn.sigmoid, partial(jax.nn.gelu, approximate=False)),
    lambda y: jnp.log(2 + jnp.cos(y)) + (1 + y * y) ** -2,
    lambda y: jnp.clip(y, -0.5, 0.7),
    lambda y: jnp.maximum(0.1, y),
    lambda y: jnp.tanh(y) ** 3,
    lambda y: y / (1 + jnp.square(y)),
    lambda y: y + lax.stop_gradient(y),
    lambda y: jnp.where(
        (y > -0.3) & (y < 0.9), jnp.clip(y, -0.3, 0.9) + 0.3, jnp.where(y < 0, 0, 1.2)
    ),
]
BINARY = [jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum]


class Program:
    """Traced again from the same seed, it draws the same steps and the same weights."""

    def __init__(self, seed, gain, is_differentiated):
        # JAX cannot differentiate a broadcast that also transposes.
        self.is_differentiated = is_differentiated
        self.rng, self.gain = np.random.default_rng(seed), gain
        self.last = bool(self.rng.integers(2))

    def weight(self, *shape):
        """Most depend on the gain, so that their gradient is needed. The others are constants."""
        values = self.rng.standard_normal(shape).astype(np.float32)
        is_constant = self.rng.random() < 0.3
        return jnp.asarray(values) * (1 + 0.1 * jnp.cos((1 if is_constant else self.gain) * values))

    def per_channel(self, x):
        shape = [1] * x.ndim
        shape[-1 if self.last else 1] = x.shape[-1 if self.last else 1]
        return self.weight(*shape)

    def spatial(self, x, values, neutral):
        return [neutral, *values, neutral] if self.last else [neutral, neutral, *values]

    def conv(self, x, keeps_shape=False):
        rng, rank, channels = self.rng, x.ndim - 2, x.shape[-1 if self.last else 1]
        groups = pick(rng, [g for g in (1, 1, 1, 2, channels) if channels % g == 0])
        made = channels if keeps_shape else groups * pick(rng, [1, 2, 6] if groups < 3 else [1])
        kernel, space = rng.integers(1, 4, rank).tolist(), "DHW"[-rank:]
        numbers = (f"N{space}C", f"{space}IO") if self.last else (f"NC{space}", f"OI{space}")
        shape = (
            (*kernel, channels // groups, made)
            if self.last
            else (made, channels // groups, *kernel)
        )
        w = self.weight(*shape) * (made / np.prod(shape)).item() ** 0.5
        w = jnp.flip(w, range(rank) if self.last else range(2, w.ndim)) if rng.random() < 0.2 else w
        kind = (
            "same" if keeps_shape else pick(rng, ["same", "same", "strided", "spread", "dilated"])
        )
        kind = "same" if kind == "spread" and x.size > 4000 else kind
        stride, spread, dilation = (
            [1 + (kind == k)] * rank for k in ("strided", "spread", "dilated")
        )
        padding = [(1, k - 1) for k in kernel] if kind == "spread" else "SAME"
        numbers = (*numbers, numbers[0])
        return lax.conv_general_dilated(x, w, stride, padding, spread, dilation, numbers, groups)

    def layer(self, x, keeps_shape=False):
        return self.finished(self.conv(x, keeps_shape))

    def finished(self, y):
        for _ in range(self.rng.integers(4)):
            y = pick(self.rng, [self.activation, self.broadcast, self.broadcast, self.reshaped])(y)
        return y

    def pool(self, x):
        kernel, stride = (
            self.spatial(x, self.rng.integers(1, n, x.ndim - 2).tolist(), 1) for n in (4, 3)
        )
        start, combine = pick(self.rng, [(-np.inf, lax.max), (0.0, lax.add), (np.inf, lax.min)])
        x = x + 0.1 * self.weight(*x.shape)  # Rounding must not decide a tie.
        y = lax.reduce_window(x, start, combine, kernel, stride, "SAME")
        return y / np.prod(kernel).item() if combine is lax.add else y

    def resize(self, x):
        rng, is_own = self.rng, self.rng.random() < 0.3
        size = rng.integers(2, (30, 12, 6)[x.ndim - 3], x.ndim - 2).tolist()
        method = pick(rng, ["nearest", "linear", "linear", "cubic"])
        if is_own:
            y = jconv.interpolate(x, size, mode=method, channels_last=self.last)
        else:
            shape = (len(x), *size, x.shape[-1]) if self.last else (*x.shape[:2], *size)
            y = jax.image.resize(x, shape, method, antialias=bool(rng.integers(2)))
        return self.finished(y)

    def rearranged(self, x):
        axis, space = int(self.rng.integers(x.ndim)), self.spatial(x, [1] * (x.ndim - 2), 0)
        order = self.rng.permutation(x.ndim).tolist()
        ways = [
            lambda: jnp.concatenate([x, self.layer(x, keeps_shape=True)], axis),
            lambda: sum(jnp.split(jnp.concatenate([x, 2 * x], axis), 2, axis)),
            lambda: jnp.pad(x, [(n, 2 * n) for n in space], constant_values=0.5),
            lambda: lax.slice_in_dim(x, 0, None, 2, axis),
            lambda: jnp.tanh(x.transpose(order)).transpose(np.argsort(order).tolist()),
        ]
        return self.layer(pick(self.rng, ways)())

    def activation(self, x):
        return pick(self.rng, ACTIVATIONS)(x)

    def broadcast(self, x):
        """With an operand that varies along any axes, stored in any order."""
        rng, kind = self.rng, self.rng.integers(4)
        axes = rng.permutation(x.ndim)[: rng.integers(x.ndim + 1)].tolist()
        axes = sorted(axes) if self.is_differentiated else axes
        if kind == 0:
            other = lax.broadcast_in_dim(self.weight(*(x.shape[a] for a in axes)), x.shape, axes)
        elif kind == 1:
            other = self.weight(*(n if a in axes else 1 for a, n in enumerate(x.shape)))
        else:
            other = self.per_channel(x)
        return pick(rng, BINARY)(*pick(rng, [(x, other), (other, x)]))

    def reshaped(self, x):
        """Work on the values in another shape or order, and go back."""
        rng, kind = self.rng, self.rng.integers(4)
        order = rng.permutation(x.ndim).tolist()
        if kind == 0:
            y = x.reshape(pick(rng, [(-1,), (1, *x.shape), x.shape[::-1], (-1, x.shape[-1])]))
        elif kind == 1:
            y = x.transpose(order)
        elif kind == 2 or self.is_differentiated:
            y = lax.reshape(x, x.shape, order)
        else:
            shape = np.array(x.shape)[np.argsort(order)].tolist()
            y = lax.broadcast_in_dim(x, (1, *shape), [1 + axis for axis in order])
        y = y + self.weight(*[1] * (y.ndim - 1), y.shape[-1]) if rng.integers(2) else y
        return self.activation(y).reshape(x.shape)

    def reduction(self, x):
        axes = tuple(self.rng.permutation(x.ndim)[: self.rng.integers(1, x.ndim)].tolist())
        centered = x - 0.5 * x.mean(axes, keepdims=True)
        return centered * lax.rsqrt(1 + jnp.square(centered).mean(axes, keepdims=True))

    def norm(self, x):
        """Over any axes, with the last one in groups or not, and then a layer's usual ending."""
        rng, groups = self.rng, pick(self.rng, [n for n in (1, 2, 3) if x.shape[-1] % n == 0])
        y = x.reshape(*x.shape[:-1], groups, -1)
        axes = tuple(rng.permutation(y.ndim)[: rng.integers(1, y.ndim + 1)].tolist())
        mean, kind = y.mean(axes, keepdims=True), rng.integers(3)
        if kind == 0:
            variance = jnp.maximum((y * y).mean(axes, keepdims=True) - mean * mean, -0.1)
            y = (y - mean) * lax.rsqrt(0.5 + variance)
        elif kind == 1:
            y = (y - mean) / jnp.sqrt(0.5 + y.var(axes, keepdims=True))
        else:
            y = y * jax.nn.sigmoid(mean + 0.1 * mean.sum(rng.integers(y.ndim), keepdims=True))
        return self.finished(y.reshape(x.shape) * self.per_channel(x) + self.per_channel(x))

    def dense(self, x):
        size = x.shape[-1]
        return self.finished(x @ (self.weight(size, size) / size**0.5))

    def twice(self, x):
        y = self.layer(x, keeps_shape=True)
        return pick(self.rng, BINARY[:4])(
            self.activation(y), pick(self.rng, [x, y, jnp.flip(y, 1)])
        )

    def nested(self, x):
        seed, kind = self.rng.integers(1 << 30), self.rng.integers(7)

        def body(x, gain):
            inner = Program(seed, gain, self.is_differentiated)
            inner.last = self.last
            return jnp.tanh(inner.twice(x)) if kind < 2 else inner.twice(x)

        if kind == 0:
            return lax.scan(lambda x, g: (body(x, g), None), x, jnp.stack([self.gain] * 2))[0]
        if kind == 1:
            return lax.fori_loop(0, 2, lambda _, x: body(x, self.gain), x)
        if kind == 2:
            return lax.cond(self.gain > self.rng.random(), body, lambda x, g: x * g, x, self.gain)
        if kind == 3:
            return reverse_gradient(body(x, self.gain), jnp.cos(self.gain))
        wrap = (jax.jit, jax.checkpoint, partial(jax.checkpoint, prevent_cse=False))[kind - 4]
        return wrap(body)(x, self.gain)

    def equal_convs(self, x):
        """The compiler merges them."""
        rows, w = x.reshape(1, 1, -1), self.weight(2, 1, 3)
        first, second = (self.activation(lax.conv(rows, w, (1,), "SAME")) for _ in range(2))
        return first * second

    def wide_sums(self, x):
        """On so many cells that the kernel along rows makes them, and their gradient."""
        window, padding = self.rng.integers(2, 5, 2).tolist(), pick(self.rng, ["SAME", "VALID"])
        image = jnp.resize(x, (101, 103))
        return lax.reduce_window(image, 0.0, lax.add, window, window, padding) / 16

    def biased_rows(self, x):
        """So many that a kernel sums the bias's gradient."""
        rows = jnp.resize(x, (pick(self.rng, [1, 2]), 700, 3))
        numbers, w = ("NWC", "WIO", "NWC"), self.weight(2, 3, 16) / 3
        y = lax.conv_general_dilated(rows, w, (1,), "SAME", dimension_numbers=numbers)
        return jnp.tanh(y + self.weight(1, 1, 16)) / 16

    def run(self, x):
        values = [self.layer(x if self.last else jnp.moveaxis(x, -1, 1))]
        steps = [self.layer] * 3 + [
            self.pool,
            self.reduction,
            self.norm,
            self.norm,
            self.dense,
            self.twice,
            self.nested,
            self.nested,
            self.resize,
            self.resize,
            self.rearranged,
            self.rearranged,
        ]
        for _ in range(self.rng.integers(1, 5)):
            source = values[-1] if self.rng.random() < 0.8 else pick(self.rng, values)
            values.append(pick(self.rng, steps)(source))
        results = [values[-1], *(value for value in values[:-1] if self.rng.random() < 0.2)]
        rare = [self.equal_convs, self.wide_sums, self.biased_rows]
        return results + [step(values[-1]) for step in rare if self.rng.random() < 0.3]


def random_program(seed, is_differentiated):
    """A function of data and a scalar gain, and its arguments."""
    rng = np.random.default_rng([seed, 1])
    rank = pick(rng, [1, 2, 2, 3])
    sizes = [pick(rng, [(6, 24), (6, 6, 9), (4,)][rank - 1]) for _ in range(rank)]
    x = rng.standard_normal((pick(rng, [1, 2, 6]), *sizes, pick(rng, [1, 3, 6, 16])), np.float32)
    return lambda x, gain: Program(seed, gain, is_differentiated).run(x), (x, np.float32(0.7))
