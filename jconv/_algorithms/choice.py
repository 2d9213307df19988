"""The automatic choice of algorithm: a rule on geometry, dtype and platform, argued from cost."""

from math import prod

import jax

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
    terms = summed * g.taps
    if g.groups == 1 and summed >= VECTOR_LANES and terms > MAX_UNROLLED_TERMS:
        return False  # One product sums the channels faster than several passes over the result.
    if p.op == "correlate" and g.taps == 1:  # The only copy to save is that which parts the groups.
        limit = 128 if g.groups > 1 else 4
    elif p.op == "correlate":
        limit = 64 if g.groups > 1 else 32
    elif terms <= 4 * VECTOR_LANES:
        limit = 128
    else:
        limit = 64 if g.groups > 1 or terms <= MAX_UNROLLED_TERMS else 32
    return p.x_channels * p.y_channels <= limit and not direct.declines(p)


def _winograd_pays(p: Problem) -> bool:
    if p.op == "correlate" or winograd.declines(p) or p.sum_dtype != "float32" or p.is_strict:
        return False
    if p.geometry.rank == 1 and min(p.geometry.padding[0]) <= 0:  # Perhaps causal, padded by hand.
        return False
    gather = winograd.as_gather(p)
    g, made = gather.geometry, gather.y_channels
    # Enough windows must share the transformed weight.
    windows = max(2 * made, 512 if p.geometry.unit_stride else 1024)
    if winograd.saving(p) < 1.65 or gather.positions < windows:
        return False
    # The transforms and transposes pass over the data, and enough products must repay them.
    depth = min(gather.x_channels, made) * prod(g.kernel[1:]) * winograd.pieces(g)
    if g.rank == 1:
        enough = 128 if p.geometry.channels_last else 256
    else:
        slow_rival = p.geometry.channels_last and made >= 32 and not _FAST_ON_WIDE_IMAGES
        enough = 48 if slow_rival else 96
    return gather.x_channels >= VECTOR_LANES and made >= 2 * VECTOR_LANES and depth >= enough


def _library_convolves_well(p: Problem) -> bool:
    """Whether XLA's CPU convolution is about as fast as its matrix product, with no copy."""
    g = p.geometry
    if g.rank > 2 or p.sum_dtype != "float32" or not p.overlapping:
        return False
    if p.op == "correlate":
        dense = g.groups == 1 and min(p.x_channels, p.y_channels) >= VECTOR_LANES
        return dense and g.rank == 1 and g.unit_stride
    if p.op == "scatter" and p.weight_outweighs_windows:
        # Only lax leaves a weight of this order in place, which counts if there is little else.
        return p.weight_order == "KOI" and g.groups == 1 and p.positions <= 64
    if p.op == "scatter":
        return g.unit_stride and _library_convolves_well(p.mirrored())
    if g.rank == 2 and prod(g.grid) > prod(g.size):  # XLA then leaves YNNPACK for a slower library.
        return False
    if g.unit_stride and p.y_channels <= VECTOR_LANES:  # "matmul" then copies the thin side.
        return False
    if not p.taps_first and p.weight_outweighs_windows:  # lax would reorder the weight.
        return False
    if p.x_channels < (4 * VECTOR_LANES if g.groups > 1 else VECTOR_LANES):
        # On a thin channels-last input, as in a stem, "matmul" would have to transpose the result.
        return g.groups == 1 and g.channels_last and p.y_channels >= 32
    if g.rank == 1:
        return g.groups == 1 or not p.weight_dwarfs_data
    if g.groups > 1 or p.weight_outweighs_windows:
        return False
    # With 32 outputs or more, a product repays copying the windows of an image.
    wide = p.y_channels >= 32 and (p.x_channels >= 32 or not g.channels_last)
    return not wide or (_FAST_ON_WIDE_IMAGES and (g.channels_last or not g.unit_stride))
