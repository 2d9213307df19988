"""The automatic choice of algorithm: a rule on geometry, dtype and platform, argued from cost."""

from math import prod

import jax
from jax import lax

from jconv._algorithms import direct, winograd
from jconv._algorithms.problem import Problem
from jconv._arrays import VECTOR_LANES
from jconv._overlap import MAX_UNROLLED_TERMS

_FAST_ON_WIDE_IMAGES = jax.__version_info__ >= (0, 11)


def choose(p: Problem) -> str:
    if p.platform == "cpu":
        return _on_cpu(p)
    if p.platform == "gpu":
        return _on_gpu(p)
    return "lax"


def _on_cpu(p: Problem) -> str:
    if _groups_are_thin(p):
        return "direct"
    if _winograd_pays(p):
        return "winograd"
    return "lax" if _library_convolves_well(p) else "matmul"


def _on_gpu(p: Problem) -> str:
    """cuDNN, but for the layers on which it is reported to be slow, or cannot run."""
    g = p.geometry
    depthwise = g.groups > 1 and p.x_channels == p.y_channels == 1
    if depthwise and (p.is_integer or p.op != "gather" or max(g.dilation) > 1):
        return "direct"
    if p.is_integer:
        return "matmul"
    if p.op == "scatter" and not g.unit_stride:
        few_channels = p.x_channels < VECTOR_LANES
        if g.rank == 1 or (few_channels and (g.rank == 3 or not p.overlapping)):
            return "matmul"
    return "lax"


def _groups_are_thin(p: Problem) -> bool:
    """Whether a matrix product would reuse each copied value too few times to pay for the copy."""
    g = p.geometry
    summed = p.y_channels if p.op == "scatter" else p.x_channels
    if g.groups == 1 and summed >= VECTOR_LANES and summed * g.taps > MAX_UNROLLED_TERMS:
        return False  # One product sums the channels faster than several passes over the result.
    if g.taps == 1:
        limit = 128 if g.groups > 1 else 4  # The only copy to save is that which parts the groups.
    elif p.op == "correlate":
        limit = 64 if g.groups > 1 else 4
    else:
        limit = 32
    return p.x_channels * p.y_channels <= limit and not direct.declines(p)


def _winograd_pays(p: Problem) -> bool:
    g = p.geometry
    if p.op == "correlate" or winograd.declines(p) or p.sum_dtype != "float32":
        return False
    if lax.Precision.HIGHEST in (p.precision or ()):
        return False
    if g.rank == 1 and min(g.padding[0]) <= 0:  # Perhaps a causal layer that was padded by hand.
        return False
    # The transforms pass over the data and the weight, and enough products must repay both.
    channels = min(p.x_channels, p.y_channels)
    depth = channels * prod(g.kernel[1:]) * min(winograd.pieces(g), 2)
    enough_windows = p.positions >= max(512, 2 * p.y_channels)
    return winograd.saving(g) >= 1.65 and channels >= 16 and depth >= 96 and enough_windows


def _library_convolves_well(p: Problem) -> bool:
    """Whether XLA's CPU convolution is about as fast as its matrix product, with no copy."""
    g = p.geometry
    if p.op == "correlate" or g.rank > 2 or p.sum_dtype != "float32" or not p.overlapping:
        return False
    if p.op == "scatter":
        return g.unit_stride and _library_convolves_well(p.mirrored())
    if prod(g.grid) > prod(g.size):  # XLA then leaves YNNPACK for a slower library.
        return False
    if g.unit_stride and p.y_channels <= VECTOR_LANES:  # "matmul" then copies the thin side.
        return False
    if p.taps_last and p.weight_outweighs_windows:  # lax would reorder the weight.
        return False
    if p.x_channels < (4 * VECTOR_LANES if g.groups > 1 else VECTOR_LANES):
        # On a thin channels-last input, as in a stem, "matmul" would have to transpose the result.
        return g.groups == 1 and g.channels_last and p.y_channels >= 32
    # With 32 outputs or more, a product repays copying the windows of an image.
    wide = g.rank == 2 and p.y_channels >= 32 and (p.x_channels >= 32 or not g.channels_last)
    return not wide or (_FAST_ON_WIDE_IMAGES and g.channels_last)
