"""The same call gives PyTorch's numbers."""

from functools import partial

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


@pytest.mark.parametrize("seed", range(48))
def test_interpolate(seed):
    """In float32, where PyTorch's rounding of the places shows."""
    rng, rank = np.random.default_rng(seed), (1, 2, 2, 3)[seed % 4]
    smooth = [["linear"], ["bilinear", "bicubic", "lanczos"], ["trilinear"]][rank - 1]
    mode = str(rng.choice(["nearest", "nearest-exact", "area", *smooth * 2]))
    size, counts = rng.integers(4, (900, 50, 12)[rank - 1], (2, rank)).tolist()
    scales = rng.choice([0.37, 0.5, 1, 1.02, 1.7, 2, 2.03], rank).tolist()
    options = (
        {"size": counts}
        if seed % 3
        else {"scale_factor": scales, "recompute_scale_factor": seed % 9 == 0}
    )
    options |= {"mode": mode, "antialias": mode == "lanczos" or (mode[:2] == "bi" and seed % 8 < 4)}
    options |= {"align_corners": bool(rng.integers(2))} if mode in smooth[:2] else {}
    x = normal(rng, 2, 3, *size)
    assert_close(jconv.interpolate(x, **options), F.interpolate(torch.tensor(x), **options).numpy())
    if rank == 2 and mode != "area":
        x = rng.integers(0, 256, x.shape, np.uint8)
        theirs = F.interpolate(torch.tensor(x), **options).numpy()
        assert abs(np.asarray(jconv.interpolate(x, **options), int) - theirs).max() <= 1


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "size"),
    [("bilinear", (5, 1, 4)), *((m, (5, 8)) for m in ("nearest", "bilinear", "bicubic"))],
)
def test_grid_sample_of_an_affine_grid(rng, mode, size, padding_mode, align_corners):
    def warped(module, x, theta, flow):
        grid = module.affine_grid(theta, (2, 3, *flow.shape[1:-1]), align_corners) + flow
        return module.grid_sample(x, grid, mode, padding_mode, align_corners)

    rank = len(size)
    arrays = (
        normal(rng, 2, 3, *size),
        normal(rng, 2, rank, rank + 1),
        normal(rng, 2, *[4] * rank, rank),
    )
    check_values_and_gradients(partial(warped, jconv), partial(warped, F), *arrays)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling_with_indices_and_unpooling(rng, rank):
    def model(module, x):
        pool, adaptive, unpool = (
            getattr(module, f"{name}{rank}d")
            for name in ("max_pool", "adaptive_max_pool", "max_unpool")
        )
        y, indices = pool(x, 3, 2, 1, return_indices=True)
        z, places = adaptive(x, 4, return_indices=True)
        return unpool(y, indices, 3, 2, 1, x.shape[2:]) + unpool(z, places, 2, output_size=x.shape)

    x = rng.integers(0, 9, (2, 3, *[7] * rank)).astype(np.float32)
    check_values_and_gradients(partial(model, jconv), partial(model, F), x)


def test_divisor_override(rng):
    ours, theirs = (
        partial(m.avg_pool2d, kernel_size=3, padding=1, ceil_mode=True, divisor_override=5)
        for m in (jconv, F)
    )
    check_values_and_gradients(ours, theirs, normal(rng, 2, 3, 8, 9))
