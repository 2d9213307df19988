"""The same call gives PyTorch's numbers."""

import jax
import numpy as np
import pytest
from cases import assert_close, normal, random_case

import jconv

torch = pytest.importorskip("torch")
F = torch.nn.functional


def check_values_and_gradients(ours, theirs, *arrays):
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    expected = theirs(*tensors)
    dy = normal(np.random.default_rng(1), *expected.shape)
    gradients = torch.autograd.grad(expected, tensors, torch.tensor(dy).double())

    @jax.jit
    def run(*arrays):
        y, pullback = jax.vjp(ours, *arrays)
        return [y, *pullback(dy)]

    assert_close(run(*arrays), [tensor.detach().numpy() for tensor in (expected, *gradients)])


@pytest.mark.parametrize("seed", range(300, 309))
def test_convolutions_take_the_same_positional_arguments(rng, seed):
    case = random_case(seed, min_padding=0)
    stride, dilation, groups = (case.options[name] for name in ("stride", "dilation", "groups"))

    def check(name, arrays, *options):
        ours, theirs = (getattr(module, f"{name}{len(stride)}d") for module in (jconv, F))
        check_values_and_gradients(
            lambda *a: ours(*a, *options), lambda *a: theirs(*a, *options), *arrays
        )

    most, least = ([end(pair) for pair in case.options["padding"]] for end in (max, min))
    check("conv", (case.x, case.w, normal(rng, len(case.w))), stride, most, dilation, groups)
    arrays = case.y, case.w, normal(rng, case.x.shape[1])
    check("conv_transpose", arrays, stride, least, case.output_padding, groups, dilation)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_same_padding_in_each_mode(rng, mode):
    module = torch.nn.Conv2d(2, 3, (4, 3), padding="same", padding_mode=mode, bias=False)
    check_values_and_gradients(
        lambda x, w: jconv.conv2d(x, w, padding="same", padding_mode=mode),
        lambda x, w: torch.func.functional_call(module, {"weight": w}, x),
        normal(rng, 2, 2, 6, 5),
        normal(rng, 3, 2, 4, 3),
    )


@pytest.mark.parametrize("window", [(3, 1, 1, 1), ((2, 3), (2, 1), (0, 2), (3, 2))])
def test_unfold_and_fold(rng, window):
    x = normal(rng, 2, 3, 7, 8)
    check_values_and_gradients(
        lambda x: jconv.unfold(x, *window), lambda x: F.unfold(x, *window), x
    )
    check_values_and_gradients(
        lambda columns: jconv.fold(columns, (7, 8), *window),
        lambda columns: F.fold(columns, (7, 8), *window),
        normal(rng, *jconv.unfold(x, *window).shape),
    )


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad(rng, mode):
    check_values_and_gradients(
        lambda x: jconv.pad(x, [(3, 0), (1, 2)], mode),
        lambda x: F.pad(x, (1, 2, 3, 0), mode),
        normal(rng, 2, 3, 4, 5),
    )
