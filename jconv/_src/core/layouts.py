"""Axis orders, named by strings of letters such as "NCS" for data and "OIK" for a weight."""

from jax import Array, lax

from jconv._src.core.geometry import Geometry, Ints


def axes_of(layout: str, ndim: int) -> dict[str, range]:
    """Map each letter of a layout to its axes. K (kernel) and S (spatial) stand for one per rank.

    >>> axes_of("NSC", 4)
    {'N': range(0, 1), 'S': range(1, 3), 'C': range(3, 4)}
    """
    wide = sum(letter in "KS" for letter in layout)
    rank = (ndim - len(layout) + wide) // max(wide, 1)
    axes, start = {}, 0
    for letter in layout:
        axes[letter] = range(start, start + (rank if letter in "KS" else 1))
        start = axes[letter].stop
    return axes


def _axis_order(ndim: int, source: str, target: str) -> list[int]:
    axes = axes_of(source, ndim)
    return [axis for letter in target for axis in axes[letter]]


def permute(array: Array, source: str, target: str) -> Array:
    return lax.transpose(array, _axis_order(array.ndim, source, target))


def permuted_shape(shape: Ints, source: str, target: str) -> Ints:
    return tuple(shape[axis] for axis in _axis_order(len(shape), source, target))


def swap_letters(weight_layout: str) -> str:
    """The same axes as the transposed op sees them, for which inputs are outputs."""
    return weight_layout.translate(str.maketrans("OI", "IO"))


def as_transposed_weight(w: Array, layout: str, groups: int) -> Array:
    """Turn the weight of a convolution with input dilation into that of a transposed one.

    The layout stays. The taps are flipped, and the groups move from the O axis to the I axis.
    """
    return with_groups_on_inputs(lax.rev(w, axes_of(layout, w.ndim)["K"]), layout, groups)


def with_groups_on_inputs(w: Array, layout: str, groups: int) -> Array:
    if groups == 1:
        return w
    w = split_axis(w, axes_of(layout, w.ndim)["O"][0], groups)
    w = permute(w, layout.replace("O", "GO"), layout.replace("I", "GI"))
    axis = axes_of(layout, w.ndim - 1)["I"][0]
    return lax.collapse(w, axis, axis + 2)


def split_axis(array: Array, axis: int, count: int) -> Array:
    """Split an axis in two, of which the first has length `count`."""
    shape = array.shape
    return array.reshape(*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])


def swap_channels(w: Array, groups: int) -> Array:
    """Exchange a weight's two channel axes within each group."""
    if groups == 1:  # XLA cancels the caller's transpose only if no reshape lies between.
        return w.swapaxes(0, 1)
    return lax.collapse(permute(split_axis(w, 0, groups), "GOIK", "GIOK"), 0, 2)


def mirror_weight(w: Array, groups: int) -> Array:
    return lax.rev(swap_channels(w, groups), range(2, w.ndim))


def per_channel(g: Geometry, values: Array) -> Array:
    """Shape one value, or one per channel, to broadcast against data."""
    return values.reshape(g.shape(1, values.size, (1,) * g.rank))


def along_weight(values: Array, order: str, ndim: int, groups: int, made: str) -> Array:
    """Shape one value per output channel to broadcast against a weight whose groups are split off.

    `made` is the letter of the output channels within a group.
    """
    values = values.reshape(groups, -1, *[1] * (ndim - 1))
    return permute(values, "GOIK" if made == "O" else "GIOK", order.replace("O", "GO"))
