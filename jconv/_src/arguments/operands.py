"""Check the arrays of a convolution against each other, and bring them to one form."""

import itertools
from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src import compat
from jconv._src.arguments.qarray import QArray
from jconv._src.arguments.windows import read_flag, read_name
from jconv._src.core.dtypes import common_dtype
from jconv._src.core.geometry import Ints
from jconv._src.core.layouts import axes_of
from jconv._src.core.problem import Precision
from jconv._src.errors import BadTypeError, BadValueError

_LAYOUTS = ["".join(order) for order in itertools.permutations("OIK")]
_PRECISIONS = {
    lax.Precision.DEFAULT: ("default", "fastest", "bfloat16"),
    lax.Precision.HIGH: ("high", "tensorfloat32", "bfloat16_3x"),
    lax.Precision.HIGHEST: ("highest", "float32"),
}
_PRECISION_NAMES = {name: level for level, names in _PRECISIONS.items() for name in names}


def as_array(name: str, value: Any) -> Array:
    if isinstance(value, QArray):
        raise BadTypeError(f"{name} is a QArray. Call its dequantize(), or use jconv.quant.")
    if not isinstance(value, Array):
        raise BadTypeError(f"{name} must be an array, not {type(value).__name__}.")
    return value


def default_layout(transposed: bool) -> str:
    """PyTorch's weight layout."""
    return "IOK" if transposed else "OIK"


def read_layout(layout: Any) -> str:
    if isinstance(layout, str) and layout.upper() in _LAYOUTS:
        return layout.upper()
    error = BadValueError if isinstance(layout, str) else BadTypeError
    raise error(
        f"weight_layout={layout!r} must order the letters O (output channels), I (input channels) "
        "and K (all kernel axes), such as 'OIK' or 'KIO'."
    )


def weight_array(weight: Any) -> Array:
    return weight.dequantize() if isinstance(weight, QArray) else as_array("weight", weight)


def read_weight(weight: Any, layout: str) -> Array:
    weight = weight_array(weight)
    if weight.ndim < 3 or 0 in weight.shape:
        raise BadValueError(
            f"weight has shape {weight.shape}, but it needs two channel axes and at least one "
            f"kernel axis, none of them empty, in the order {layout!r}."
        )
    return weight


def layout_hint(
    x: Ints, weight: Ints, layout: str, groups: int, transposed: bool, last: bool
) -> str:
    """Name the other layouts under which the channels of x and of the weight would agree."""
    rank = len(weight) - 2

    def fits(layout: str, last: bool) -> bool:
        axes = axes_of(layout, len(weight))
        inputs, outputs = weight[axes["I"][0]], weight[axes["O"][0]]
        channels = x[-1] if last else x[-rank - 1]
        if transposed:
            return inputs == channels and inputs % groups == 0
        return inputs * groups == channels and outputs % groups == 0

    def taps(layout: str) -> int:
        return prod(weight[axis] for axis in axes_of(layout, len(weight))["K"])

    others = sorted((o for o in _LAYOUTS if o != layout and fits(o, last)), key=taps)
    hints = [f"weight_layout={o!r}" for o in others if taps(o) == taps(others[0])]
    if fits(layout, not last):
        hints.append(f"channels_last={not last}")
    return f" The shapes look like another layout: try {' or '.join(hints)}." if hints else ""


def flatten_batch(name: str, x: Array, rank: int) -> tuple[Array, Callable[[Array], Array]]:
    """Give x exactly one batch axis. The returned function gives a result x's batch axes."""
    if x.ndim < rank + 1:
        raise BadValueError(
            f"{name} has shape {x.shape}, but a {rank}-D op needs a channel axis and {rank} "
            "spatial axes, after any batch axes."
        )
    batch, example = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    return x.reshape(prod(batch), *example), lambda y: y.reshape(*batch, *y.shape[1:])


def spatial_size(x: Array, channels_last: bool) -> Ints:
    return x.shape[1:-1] if channels_last else x.shape[2:]


def read_image(x: Any, channels_last: Any) -> tuple[Array, Ints]:
    data = as_array("x", x)
    size = spatial_size(data, read_flag("channels_last", channels_last))
    if data.ndim < 3 or 0 in size:
        raise BadValueError(
            f"x has shape {data.shape}, but it needs one batch axis, a channel axis, and spatial "
            "axes that are not empty. Add missing axes with None."
        )
    return data, size


def channel_count(x: Array, channels_last: bool) -> int:
    return x.shape[-1 if channels_last else 1]


def check_bias_shape(shape: Ints, channels: int) -> None:
    if shape[:1] != (channels,) or prod(shape) != channels:
        raise BadValueError(
            f"bias has shape {shape}, but the output has {channels} channels. Pass a bias of shape "
            f"({channels},), or check weight_layout and groups."
        )


def read_dtype(name: str, value: Any) -> np.dtype:
    try:
        return np.dtype(jax.dtypes.canonicalize_dtype(np.dtype(value)))
    except TypeError:
        raise BadTypeError(f"{name}={value!r} is not a dtype.") from None


def result_dtype(out_dtype: Any, **arrays: Any) -> tuple[np.dtype, np.dtype]:
    """The dtype in which to multiply the arrays, and that of the result."""
    has_qarray = isinstance(arrays.get("weight"), QArray)
    absent = [
        name
        for name in arrays
        if (name == "weight" and has_qarray) or (name == "bias" and arrays[name] is None)
    ]
    given = {name: as_array(name, array) for name, array in arrays.items() if name not in absent}
    promoted = np.dtype(jnp.result_type(*given.values()))
    if not jnp.issubdtype(promoted, jnp.inexact):
        wanted = None if out_dtype is None else read_dtype("out_dtype", out_dtype)
        if not has_qarray and (wanted is None or jnp.issubdtype(wanted, jnp.integer)):
            return _integer_dtypes(promoted, wanted)
        promoted = np.dtype(np.float32) if wanted is None else common_dtype(wanted, np.float32)
    result = promoted if out_dtype is None else read_dtype("out_dtype", out_dtype)
    kind = jnp.complexfloating if jnp.issubdtype(promoted, jnp.complexfloating) else jnp.inexact
    if not jnp.issubdtype(result, kind):
        raise BadTypeError(f"out_dtype={result} cannot hold {promoted} results; leave it None.")
    if jnp.issubdtype(result, jnp.complexfloating):
        promoted = common_dtype(promoted, result)
    # A dequantized weight is float32, and rounding it to the data's dtype would lose accuracy.
    return common_dtype(promoted, np.float32) if has_qarray else promoted, result


def _integer_dtypes(promoted: np.dtype, wanted: np.dtype | None) -> tuple[np.dtype, np.dtype]:
    size = max(4, promoted.itemsize, 0 if wanted is None else wanted.itemsize)
    wide = np.dtype(f"{'u' if jnp.issubdtype(promoted, jnp.unsignedinteger) else 'i'}{size}")
    return wide, wide if wanted is None else wanted


def read_precision(precision: Any) -> Precision:
    if precision is None and (precision := compat.default_matmul_precision()) is None:
        return None
    is_pair = isinstance(precision, tuple) and not isinstance(precision, lax.DotAlgorithm)
    first, second = map(_level, precision if is_pair and len(precision) == 2 else [precision] * 2)
    return first, second


def _level(precision: Any) -> lax.Precision:
    """An algorithm for matrix products stands for the level that is as exact."""
    if isinstance(precision, str):
        precision = lax.DotAlgorithmPreset.__members__.get(precision.upper(), precision)
    if isinstance(precision, lax.DotAlgorithm):
        bits = (jnp.finfo(precision.lhs_precision_type).nmant + 1) * precision.lhs_component_count
        return _PRECISION_NAMES["highest" if bits >= 24 else "high" if bits > 8 else "default"]
    if isinstance(precision, lax.DotAlgorithmPreset):
        if precision.name.startswith(("F32", "F64")) or precision.name.endswith(
            ("X6", "X9", "TF32_F32_X3")
        ):
            return lax.Precision.HIGHEST
        return _PRECISION_NAMES[
            "high"
            if precision.name.startswith("TF32") or precision.name.endswith("X3")
            else "default"
        ]
    if isinstance(precision, lax.Precision):
        return precision
    return _PRECISION_NAMES[read_name("precision", precision, list(_PRECISION_NAMES))]
