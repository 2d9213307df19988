"""A NaN wins on the XLA back end, also in arrays so large that XLA hands them to a library."""

import jax
import numpy as np
import pytest

import jconv


@pytest.fixture(params=[0, 4321, -1])
def x(request, rng):
    values = rng.random((1, 1, 300, 300), np.float32)
    values.flat[request.param] = np.nan
    return values


@pytest.mark.parametrize("kernel", [2, 30, 300])
def test_in_a_maximum(x, kernel):
    with jconv.options(native=False):
        y = jconv.max_pool(x, kernel)
    count = 300 // kernel
    np.testing.assert_array_equal(y[0, 0], x.reshape(count, kernel, count, kernel).max((1, 3)))


@pytest.mark.parametrize("activation", ["relu", "relu6", jconv.Clip(0, 1)], ids=str)
def test_in_an_activation_that_is_summed(x, activation):
    def loss(x):
        return jconv.conv(x, np.ones((1, 1, 1, 1), np.float32), activation=activation).sum()

    with jconv.options(native=False):
        assert np.isnan(jax.jit(loss)(x))


@pytest.mark.parametrize("options", [{}, {"symmetric": True}, {"zero_point": 3}, {"axis": 2}])
def test_in_the_range_of_a_quantization(x, options):
    with pytest.raises(ValueError, match="holds an inf or a NaN"):
        jconv.quant.quantize(x, **options)
