"""The drop-ins agree with jax.lax in values, gradients and dtypes."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, normal, random_case
from jax import lax

import jconv


def check_against_lax(name, x, w, *args, routed=True, **kwargs):
    def results(module):
        y, pullback = jax.vjp(lambda x, w: getattr(module, name)(x, w, *args, **kwargs), x, w)
        return y, *pullback(jnp.cos(y))

    assert_close(*jax.jit(lambda: (results(jconv.lax), results(lax)))(), 3e-5)
    assert len(jconv.explain(getattr(jconv.lax, name), x, w, *args, **kwargs)) == routed


def shuffled(rng, case, w):
    """The operands under random dimension numbers."""
    specs = [tuple(rng.permutation(case.x.ndim).tolist()) for _ in range(3)]
    x, w = (
        array.transpose(np.argsort(spec)) for array, spec in zip((case.x, w), specs, strict=False)
    )
    return x, w, lax.ConvDimensionNumbers(*specs)


@pytest.mark.parametrize("seed", range(800, 812))
def test_conv_general_dilated(seed):
    case, rng = random_case(seed, min_padding=0), np.random.default_rng(seed)
    stride, padding, dilation, groups = (
        case.options[key] for key in ("stride", "padding", "dilation", "groups")
    )
    x, w, numbers = shuffled(rng, case, case.w)
    strides, input_dilation = ([1] * len(stride), stride) if seed % 2 else (stride, None)
    padding = "SAME_LOWER" if seed % 4 == 0 else list(padding)
    check_against_lax(
        "conv_general_dilated", x, w, strides, padding, input_dilation, dilation, numbers, groups
    )


@pytest.mark.parametrize("seed", range(820, 832))
def test_conv_transpose(seed):
    case, rng = random_case(seed, min_padding=0), np.random.default_rng(seed)
    w, transposed = normal(rng, 2, case.x.shape[1], *case.kernel), bool(seed % 2)
    x, w, numbers = shuffled(rng, case, w.swapaxes(0, 1) if transposed else w)
    padding = ["SAME", "VALID", case.options["padding"], ((0, -1),) * len(case.size)][seed // 3 % 4]
    options = (case.options["stride"], padding, case.options["dilation"], numbers, transposed)
    check_against_lax("conv_transpose", x, w, *options, use_consistent_padding=seed // 3 % 4 == 3)


def test_other_cases_go_to_lax(rng):
    x, w = normal(rng, 2, 2, 5), normal(rng, 2, 2, 3)
    name = "conv_general_dilated"
    check_against_lax(name, x, w, (2,), [(1, 1)], (3,), routed=False)
    check_against_lax(name, x[..., 0], w[..., 0], (), "VALID", routed=False)
    assert jconv.lax.conv_general_dilated(x[..., :2], w, (1,), "VALID").shape == (2, 2, 0)
    with pytest.raises(ValueError, match="feature"):
        jconv.lax.conv_general_dilated(x[:, :1], w, (1,), "VALID")


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [("bfloat16", None), ("float16", "float32"), ("int8", "int32"), ("complex64", None)],
)
def test_dtypes(dtype, preferred):
    x = jnp.arange(8).reshape(1, 4, 2).astype(dtype)
    ours, theirs = (
        module.conv_transpose(
            x,
            x.reshape(2, 2, 2),
            [2],
            "SAME",
            precision="highest",
            preferred_element_type=preferred,
        )
        for module in (jconv.lax, lax)
    )
    np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("name", jconv.lax.__all__)
def test_signatures(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (jconv.lax, lax)
    )
    assert ours == theirs
