"""JAX's transformations, each as a map from one function of (x, w) to another."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax


def _loss(f):
    return lambda x, w: jnp.sin(f(x, w)).sum()


def _flat(*arrays):
    return jnp.concatenate([array.ravel() for array in arrays])


def _vmap(in_axes):
    def transform(f):
        def mapped(*arguments):
            pairs = zip(arguments, in_axes, strict=True)
            lanes = [a if axis is None else jnp.stack([a, a * a], axis) for a, axis in pairs]
            return jax.vmap(f, in_axes)(*lanes)

        return mapped

    return transform


def _scan(f):
    return lambda x, w: lax.scan(lambda x, _: (x * 0.5, f(x, w)), x, length=2)[1]


def linear_transpose(f, index):
    def transposed(*arguments):
        def linear(value):
            return f(*arguments[:index], value, *arguments[index + 1 :])

        return jax.linear_transpose(linear, arguments[index])(f(*arguments))[0]

    return transposed


TRANSFORMS = {
    "jit": jax.jit,
    "grad": lambda f: lambda x, w: _flat(*jax.grad(_loss(f), (0, 1))(x, w)),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), jnp.cos(w)))[1],
    "checkpoint": jax.checkpoint,
    "scan": _scan,
    "vmap_x": _vmap((1, None)),
    "vmap_w": _vmap((None, 2)),
    "vmap_both": _vmap((0, 1)),
}
PAIRS = list(itertools.product(TRANSFORMS, repeat=2))


def compose(names, f):
    for name in reversed(names):
        f = TRANSFORMS[name](f)
    return f
