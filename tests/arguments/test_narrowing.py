"""Without jax_enable_x64, sums of 64-bit NumPy integers are right or refused."""

import jax
import numpy as np
import pytest

import jconv

# With 99 values of 30,000 each gives over 2**31, and with values of 30 it does not.
CALLS = {
    "correlate": lambda a: jconv.signal.correlate(a, a, "valid"),
    "lists": lambda a: jconv.signal.convolve(a.tolist(), a.tolist()),
    "convolve2d": lambda a: jconv.signal.convolve2d(a[None], a[None].astype(np.int32)),
    "fillvalue": lambda a: jconv.signal.correlate2d([[1]], a[None], fillvalue=a[0]),
    "mixed signs": lambda a: jconv.signal.convolve(a.astype(np.uint32), a.astype(np.int16)),
    "ndimage": lambda a: jconv.ndimage.convolve(a, a * 1.0),
    "cval": lambda a: jconv.ndimage.uniform_filter(a, mode="constant", cval=a[0] ** 3.0),
    "derivative": lambda a: jconv.ndimage.gaussian_filter(a**2, 0.2, 2),
    "conv": lambda a: jconv.conv(a[None], a[None, None], activation="relu6"),
    "bias": lambda a: jconv.conv(a[None, :2], a[None, None, :2], a[:1] ** 2),
    "out_dtype": lambda a: jconv.conv(*[a[None, None].astype("i2")] * 2, out_dtype=np.dtype("i8")),
    "conv_transpose": lambda a: jconv.conv_transpose1d(a[None], a[None, None]),
    "grad_input": lambda a: jconv.conv_grad_input(*[a[None, None]] * 2, (197,)),
    "grad_weight": lambda a: jconv.conv_grad_weight(*[a[None, None]] * 2, (1,)),
    "grad_bias": lambda a: jconv.conv_grad_bias(a[None, None] ** 2),
    "causal": lambda a: jconv.causal_conv1d(a[None, None], a[None]),
    "update": lambda a: jconv.causal_conv1d_update(a[None, None], None, a[None])[0],
    "transposed update": lambda a: jconv.causal_conv_transpose1d_update(
        a[None, None], None, a[None]
    )[0],
    "fold": lambda a: jconv.fold(a.reshape(9, 11) ** 2, (19,), (9,)),
    "pad_grad": lambda a: jconv.pad_grad(a[None] ** 2, (98, 0), "replicate"),
    "onnx": lambda a: jconv.onnx.conv(*[a[None, None]] * 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_sums_that_could_overflow_are_refused(name):
    with pytest.raises(ValueError, match=r"could reach .* jax_enable_x64"):
        CALLS[name](np.full(99, 30_000))
    narrow = CALLS[name](np.full(99, 30))
    with jax.enable_x64():
        np.testing.assert_array_equal(narrow, CALLS[name](np.full(99, 30)))


def test_with_the_flag_they_are_exact():
    with jax.enable_x64():
        assert CALLS["correlate"](np.full(99, 30_000)).tolist() == [89_100_000_000]


def test_large_arrays_with_small_sums_pass(rng):
    x, w = rng.integers(0, 256, (1, 64, 300)), rng.integers(-127, 128, (64, 64, 3))
    expected = jconv.conv(x.astype(np.int32), w.astype(np.int32))
    np.testing.assert_array_equal(jconv.conv(x, w), expected)
    for dtype in (np.uint8, np.int32):
        np.testing.assert_array_equal(
            jax.jit(lambda x: jconv.conv(x, w))(x.astype(dtype)), expected
        )


def test_a_traced_array_counts_with_its_dtypes_range():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jax.jit(lambda x: jconv.signal.convolve(x, np.full(99, 30_000)))(np.ones(99, np.int16))


def test_32_bit_integers_wrap_as_numpys_do():
    a = np.full(99, 30_000, np.int32)
    assert jconv.signal.correlate(a, a, "valid").tolist() == np.correlate(a, a).tolist()
