"""A layer of over three spatial axes as a sum of layers with one axis fewer.

For each tap of the first axis, that axis's windows join the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.backends.xla.arrays import add_at, slice_at, write_at, zero_pad
from jconv._src.core.formula import IDENTITY
from jconv._src.core.geometry import covered_size, with_item
from jconv._src.core.layouts import axes_of, permute, permuted_shape, split_axis
from jconv._src.core.problem import ARRAYS, Problem
from jconv._src.core.target import Target


def peeled(p: Problem) -> Problem:
    """The layer of one tap. It is channels last, where joining the batch moves nothing."""
    return replace(
        p,
        geometry=replace(p.geometry.on_axes(slice(1, None)), channels_last=True),
        batch=p.batch * p.geometry.grid[0],
        out_dtype=p.sum_dtype,
        epilogue=IDENTITY,
    )


@dataclass(frozen=True)
class Peeled:
    inner: Callable[..., Array]

    def __call__(self, p: Problem, target: Target, a: Array, b: Array, *extras: Array) -> Array:
        g, part, axis = p.geometry, peeled(p), axes_of(p.weight_order, p.geometry.rank + 2)["K"][0]
        (before, after), stride, made = g.padding_to(g.covered)[0], g.stride[0], ARRAYS[p.op][2]
        span = covered_size(g.grid[0], 1, stride)
        given = {
            name: array if name == "w" else permute(array, g.layout, "NSC")
            for name, array in zip(ARRAYS[p.op], (a, b), strict=False)
        }
        if "x" in given:
            given["x"] = zero_pad(given["x"], 1, [(before, after)])

        def operand(name: str, tap: Any) -> Array:
            array = given[name]
            if name == "w":
                return lax.dynamic_index_in_dim(array, tap, axis, keepdims=False)
            if name == "x":
                array = slice_at(array, tap * g.dilation[0], span, 1)[:, ::stride]
            return lax.collapse(array, 0, 2)

        def add_tap(tap: Any, sums: Array) -> Array:
            term = self.inner(part, target, *(operand(name, tap) for name in given))
            if made == "w":
                return write_at(sums, jnp.expand_dims(term, axis), tap, axis)
            term = split_axis(term, 0, p.batch)
            if made == "y":
                return sums + term
            gaps = with_item(((0, 0, 0),) * term.ndim, 1, (0, 0, stride - 1))
            return add_at(
                sums, lax.pad(term, np.zeros((), term.dtype), gaps), tap * g.dilation[0], 1
            )

        shape = p.shapes[2] if made == "w" else permuted_shape(p.shapes[2], g.layout, "NSC")
        shape = with_item(shape, 1, g.covered[0]) if made == "x" else shape
        sums = lax.fori_loop(0, g.kernel[0], add_tap, jnp.zeros(shape, p.sum_dtype))
        if made == "w":
            return sums
        sums = zero_pad(sums, 1, [(-before, -after)]) if made == "x" else sums
        return p.epilogue.evaluate(permute(sums, "NSC", g.layout), *extras)[0]
