"""Which of the XLA formulations to use: rules on geometry, dtype and platform."""

from math import prod

from jconv._src import compat
from jconv._src.backends.xla import direct
from jconv._src.backends.xla.arrays import VECTOR_LANES
from jconv._src.backends.xla.overlap import MAX_UNROLLED_TERMS
from jconv._src.core.problem import Problem
from jconv._src.core.target import Target

WIDE = 4 * VECTOR_LANES  # Channels.


def preferred(p: Problem, target: Target) -> tuple[str, str]:
    """The name of an algorithm that does not decline, and the reason for it."""
    if target.platform == "cpu":
        return _on_cpu(p)
    if target.platform == "gpu":
        return _on_gpu(p)
    return "lax", "this platform's compiler is trusted with every layer"


def _on_cpu(p: Problem) -> tuple[str, str]:
    if _groups_are_thin(p):
        return "direct", "too few channels in a group for a matrix product"
    if _library_convolves_well(p):
        return "lax", "XLA's own convolution is fast here, and needs no copy"
    return "matmul", "XLA's matrix product is faster than its convolution here"


def _on_gpu(p: Problem) -> tuple[str, str]:
    g = p.geometry
    depthwise = g.groups > 1 and p.x_channels == p.y_channels == 1
    if depthwise and (p.is_integer or p.op != "conv" or max(g.dilation) > 1):
        return "direct", "cuDNN is reported to be slow on such depthwise layers"
    if p.is_integer:
        return "matmul", "XLA has no integer convolution for a GPU"
    if p.op == "data_grad" and not g.unit_stride:
        few_channels = p.x_channels < VECTOR_LANES
        if g.rank == 1 or (few_channels and (g.rank == 3 or not p.overlapping)):
            return "matmul", "cuDNN is reported to be slow on such transposed layers"
    return "lax", "cuDNN is not reported to be slow here"


def _groups_are_thin(p: Problem) -> bool:
    """Whether a matrix product would reuse each copied value too few times to pay for the copy."""
    g = p.geometry
    terms = p.summed_channels * g.taps
    if g.groups == 1 and p.summed_channels >= VECTOR_LANES and terms > MAX_UNROLLED_TERMS:
        return False  # One product sums the channels faster than several passes over the result.
    if g.taps == 1 and (p.op == "weight_grad" or not g.channels_last):
        limit = 128 if g.groups > 1 else 4  # A product must first copy the groups apart.
    elif p.op == "weight_grad":
        limit = 64 if g.groups > 1 else 32
    elif terms <= 4 * VECTOR_LANES:
        limit = 128
    else:
        limit = 64 if g.groups > 1 or terms <= MAX_UNROLLED_TERMS else 32
    return p.x_channels * p.y_channels <= limit and not direct.declines(p)


def _library_convolves_well(p: Problem) -> bool:
    """Whether XLA's CPU convolution is about as fast as its matrix product, with no copy."""
    g = p.geometry
    if p.sum_dtype != "float32":
        return _library_has_int8_kernel(p)
    if _is_narrow_product(p):
        return True
    if g.rank > 2:  # Slow, unless "matmul" would spend its time on parting or packing the weight.
        wide = p.x_channels >= (4 if g.groups > 1 else 16) * WIDE
        return compat.NEW_XLA and p.op == "conv" and p.taps_first and p.weight_dwarfs_data and wide
    if p.op == "conv":
        return _library_runs_conv_well(p)
    if not p.overlapping:
        return False
    if p.op == "weight_grad":
        dense = g.groups == 1 and min(p.x_channels, p.y_channels) >= VECTOR_LANES
        return dense and g.rank == 1 and g.unit_stride
    if p.weight_outweighs_windows:
        # Only lax leaves a weight of this order in place, which counts if there is little else.
        return p.weight_order == "KOI" and g.groups == 1 and p.positions <= 64
    return g.unit_stride and _library_runs_conv_well(p.mirrored())


def _library_has_int8_kernel(p: Problem) -> bool:
    """Whether YNNPACK takes the layer. Any other integer convolution is widened, and very slow."""
    g = p.geometry
    if not compat.NEW_XLA or (p.dtype, p.out_dtype) != ("int8", "int32") or p.op != "conv":
        return False
    image = g.rank == 2 and g.groups == 1 and g.channels_last and prod(g.grid) <= prod(g.size)
    fewer, more = sorted((p.x_channels, p.y_channels))
    enough = fewer >= 2 * VECTOR_LANES and more >= WIDE
    return image and enough and p.overlapping and not p.weight_outweighs_windows


def _is_narrow_product(p: Problem) -> bool:
    """Whether lax becomes one product outside YNNPACK, which is slower on narrow matrices."""
    g = p.geometry
    pointwise = g.taps == g.groups == 1 and g.unit_stride and g.size == g.grid and g.channels_last
    if not pointwise or g.rank == 2 or p.op == "weight_grad" or p.weight_outweighs_windows:
        return False
    return min(p.x_channels, p.y_channels) >= 2 * VECTOR_LANES and p.summed_channels <= 4 * WIDE


def _library_runs_conv_well(p: Problem) -> bool:
    g = p.geometry
    if p.weight_outweighs_windows and (g.rank == 2 or not p.taps_first):
        return False  # lax would reorder or repack the weight.
    if not p.overlapping:
        if g.unit_stride or (g.rank == 1 and p.y_channels <= VECTOR_LANES):
            return False
        if g.rank == 1 and g.channels_last and p.x_channels >= 2 * WIDE:
            return True
        fewest = 2 * VECTOR_LANES if g.channels_last else WIDE
        return compat.NEW_XLA and g.groups == 1 and p.x_channels >= fewest
    if g.rank == 2 and prod(g.grid) > prod(g.size):  # XLA then leaves YNNPACK for another library.
        return g.groups == 1 and p.x_channels >= WIDE and g.taps <= 4
    if p.y_channels <= VECTOR_LANES and p.x_channels >= 2 * p.y_channels:
        if compat.NEW_XLA and g.rank == 2 and g.channels_last and p.x_channels >= WIDE:
            return True
        if g.unit_stride:  # "matmul" then copies the thin side.
            return False
    if p.x_channels < (WIDE if g.groups > 1 else VECTOR_LANES):
        # On a thin channels-last input, as in a stem, "matmul" would have to transpose the result.
        return g.groups == 1 and g.channels_last and p.y_channels >= WIDE
    if g.groups > 1:
        return g.rank == 1 and not p.weight_dwarfs_data
    # With many outputs, a product repays copying the windows of an image.
    wide = g.rank == 2 and p.y_channels >= WIDE and (p.x_channels >= WIDE or not g.channels_last)
    long_strided_rows = not g.unit_stride and g.grid[-1] > VECTOR_LANES
    return not wide or (compat.NEW_XLA and (g.channels_last or long_strided_rows))
