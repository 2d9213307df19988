"""The Flax layers load Flax's parameters and give Flax's results."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, normal
from flax import linen, nnx

import jconv.linen
import jconv.nnx

CONV = [
    {"kernel_size": (3, 2), "strides": 2, "padding": padding, "feature_group_count": 2}
    for padding in ["SAME", "VALID", "CIRCULAR", "REFLECT", 1, [(2, 0), 1]]
] + [
    {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2, "use_bias": False},
    {"kernel_size": (3,), "padding": [(2, 1)], "input_dilation": 2},
]
TRANSPOSED = [
    {"kernel_size": (5, 2), "strides": (2, 3), "padding": padding, "transpose_kernel": flag}
    for padding in ["SAME", "VALID", "CIRCULAR", [(2, 0), 1]]
    for flag in (False, True)
] + [
    {"kernel_size": 6, "padding": "CIRCULAR", "kernel_dilation": 3, "use_bias": False},
    {"kernel_size": (2,), "mask": np.arange(48.0).reshape(2, 4, 6) % 2, "dtype": jnp.bfloat16},
]
LAYERS = pytest.mark.parametrize(
    ("name", "options"), [("Conv", o) for o in CONV] + [("ConvTranspose", o) for o in TRANSPOSED]
)


def inputs(rng, options):
    return normal(rng, 2, *[5] * np.size(options["kernel_size"]), 4)


def check_same(ours, theirs, parameters, x):
    def results(apply):
        y, pullback = jax.vjp(apply, parameters, x)
        return y, pullback(jnp.ones_like(y))

    actual, expected = jax.jit(lambda: (results(ours), results(theirs)))()
    assert actual[0].dtype == expected[0].dtype
    assert_close(actual, expected, 1e-5 if actual[0].dtype == jnp.float32 else 2**-7)
    assert len(jconv.explain(ours, parameters, x)) == 1


@LAYERS
def test_linen(rng, name, options):
    x = inputs(rng, options)
    ours, theirs = (getattr(module, name)(6, **options) for module in (jconv.linen, linen))
    shapes = jax.eval_shape(theirs.init, jax.random.key(0), x)
    assert jax.eval_shape(ours.init, jax.random.key(0), x) == shapes
    check_same(ours.apply, theirs.apply, jax.tree.map(lambda s: normal(rng, *s.shape), shapes), x)


@LAYERS
def test_nnx(rng, name, options):
    def split(module):
        init = nnx.initializers.ones
        return nnx.split(
            getattr(module, name)(4, 6, **options, kernel_init=init, rngs=nnx.Rngs(0)),
            nnx.Param,
            ...,
        )

    (ours, _, rest), (theirs, parameters, _) = split(jconv.nnx), split(nnx)
    check_same(
        *(lambda p, x, graph=graph: nnx.merge(graph, p, rest)(x) for graph in (ours, theirs)),
        jax.tree.map(lambda array: normal(rng, *array.shape), parameters),
        inputs(rng, options),
    )


def test_the_same_seed_gives_the_same_parameters():
    layers = [module.ConvTranspose(2, 3, 4, rngs=nnx.Rngs(0)) for module in (jconv.nnx, nnx)]
    np.testing.assert_array_equal(*(layer.kernel[...] for layer in layers))


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_groups_and_output_padding(rng, transpose_kernel):
    x, w = normal(rng, 2, 4, 5), normal(rng, 4, 3, 3)
    expected = oracle.conv_transpose(x, w, [2], [(1, 1)], [1], 2, output_padding=[1]).swapaxes(1, 2)
    kernel = (
        w.T
        if transpose_kernel
        else w[..., ::-1].reshape(2, 2, 3, 3).transpose(3, 1, 0, 2).reshape(3, 2, 6)
    )
    options = {"padding": 1, "output_padding": 1, "feature_group_count": 2, "use_bias": False}
    options["transpose_kernel"] = transpose_kernel
    layer = jconv.nnx.ConvTranspose(4, 6, 3, 2, **options, rngs=nnx.Rngs(0))
    assert layer.kernel.shape == kernel.shape
    layer.kernel[...] = kernel
    assert_close(layer(x.swapaxes(1, 2)), expected)
    layer = jconv.linen.ConvTranspose(6, 3, 2, **options)
    assert_close(layer.apply({"params": {"kernel": kernel}}, x[0].T), expected[0])


def test_groups_must_divide_the_features():
    with pytest.raises(ValueError, match="feature_group_count=3 must divide both the 4 input"):
        jconv.nnx.ConvTranspose(4, 6, 3, feature_group_count=3, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_a_narrow_bias_gradient_is_summed_in_float32(rng, name):
    x, options = jnp.ones((1, 40, 40, 1)), {"kernel_size": (1, 1), "dtype": jnp.bfloat16}
    options["bias_init"] = jax.nn.initializers.normal(1)
    ours, theirs = (getattr(m, name)(1, 1, **options, rngs=nnx.Rngs(0)) for m in (jconv.nnx, nnx))
    assert nnx.grad(lambda layer: layer(x).sum())(ours)["bias"][...].item() == 1600
    noise = normal(rng, *x.shape)
    np.testing.assert_array_equal(ours(noise), theirs(noise), strict=True)
    ours, theirs = (getattr(m, name)(1, **options) for m in (jconv.linen, linen))
    variables = theirs.init(jax.random.key(0), x)
    assert jax.grad(lambda v: ours.apply(v, x).sum())(variables)["params"]["bias"].item() == 1600
    np.testing.assert_array_equal(*(m.apply(variables, noise) for m in (ours, theirs)), strict=True)
