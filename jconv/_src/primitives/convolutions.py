"""The convolution, its data gradient and its weight gradient.

Each one's backward pass is made of the other two. `core.problem` names their arrays x, y and w.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jconv._src.core.dtypes import accumulation_dtype, common_dtype
from jconv._src.core.formula import IDENTITY
from jconv._src.core.geometry import Geometry, Ints, cells_read, windows_reading, within
from jconv._src.core.layouts import axes_of, permuted_shape, split_axis
from jconv._src.core.plan import Plan
from jconv._src.core.problem import ARRAYS, Op, Precision, Problem
from jconv._src.core.requantization import Requantization
from jconv._src.options import Options
from jconv._src.planning.choice import choose
from jconv._src.primitives.halos import Part
from jconv._src.primitives.linear_op import Call, LinearOp, MappedAxes
from jconv._src.primitives.shards import Sharing, on_shards


@dataclass(frozen=True, kw_only=True)
class ConvCall(Call):
    geometry: Geometry
    transposed: bool
    precision: Precision
    algorithm: str | None
    options: Options
    causal: bool
    weight_order: str
    epilogue: Any = IDENTITY  # This and the next two are as in Problem.
    dequantizes: bool = False
    is_steady: bool = False
    # The dtype of a 16-bit layer's operands and result, whatever wider values lie between them.
    half: np.dtype | None = None

    @property
    def forward_op(self) -> Op:
        return "data_grad" if self.transposed else "conv"

    def problem(self, op: Op, a: Any, b: Any) -> Problem:
        """For operands of these shapes and dtypes."""
        g, first, second = self.geometry, a.shape, b.shape
        if op == "weight_grad":
            x_channels, y_channels = first[g.channel_axis] // g.groups, second[g.channel_axis]
        else:
            y_channels, x_channels, *_ = permuted_shape(second, self.weight_order, "OIK")
        return Problem(
            op=op,
            geometry=g,
            batch=first[0],
            x_channels=x_channels,
            y_channels=y_channels // g.groups,
            operand_dtypes=(a.dtype, b.dtype),
            dtype=self.product_dtype(a.dtype, b.dtype),
            out_dtype=np.dtype(self.half if self._stays_in_16_bits else self.dtype),
            precision=self.precision,
            causal=self.causal,
            weight_order=self.weight_order,
            epilogue=self.epilogue,
            dequantizes=self.dequantizes,
            is_steady=self.is_steady,
        )

    @property
    def _stays_in_16_bits(self) -> bool:
        """A wider result or cotangent would give up a GPU's tensor cores."""
        return self.half is not None and self.target.platform == "gpu"

    def product_dtype(self, first: np.dtype, second: np.dtype) -> np.dtype:
        """The dtype in which to multiply. Operands differ only where one is a cotangent."""
        if isinstance(self.epilogue, Requantization):
            return np.dtype(np.int8)
        if self.dequantizes:
            return accumulation_dtype(first)
        if self._stays_in_16_bits:
            return np.dtype(self.half)
        accelerated = self.target.platform != "cpu"
        if accelerated and self.dtype == jnp.bfloat16 and self.dtype in (first, second):
            return self.dtype  # Left in float32, the cotangent would not use the bfloat16 units.
        return common_dtype(first, second)

    def plan(self, problem: Problem) -> Plan:
        return choose(problem, self.target, self.algorithm, self.options)

    def like(self, array: Array) -> "ConvCall":
        return replace(self, dtype=array.dtype)


def run(op: Op, call: ConvCall, a: Array, b: Array, *extras: Array) -> Array:
    problem = call.problem(op, a, b)
    chex.assert_shape([a, b], problem.shapes[:2])
    plan = call.plan(problem)
    if plan.backend == "native" and call.target.partitioned:
        return _run_on_shards(problem, call, a, b, *extras)
    output = plan.recipe(problem, call.target, a, b, *extras)
    chex.assert_shape(output, problem.shapes[2])
    return output.astype(call.dtype)


def _run_on_shards(p: Problem, call: ConvCall, *arrays: Array) -> Array:
    """Devices may share out the batch, space, and the groups or else the channels."""
    g, (*operands, result) = p.geometry, list(ARRAYS[p.op])
    outputs, inputs = (axes_of(p.weight_order, g.rank + 2)[letter][0] for letter in "OI")
    of_x, of_y = ("g", "g") if g.groups > 1 else ("i", "o")
    space = {g.first_spatial_axis + n: f"s{n}" for n in range(g.rank)}
    factors = {
        "x": {0: "n", g.channel_axis: of_x, **space},
        "y": {0: "n", g.channel_axis: of_y, **space},
        "w": {outputs: of_y} if g.groups > 1 else {outputs: "o", inputs: "i"},
    }
    sizes = {
        "n": p.batch,
        **dict(zip(space.values(), g.size if result == "x" else g.grid, strict=True)),
    }
    channels = {"g": g.groups} if g.groups > 1 else {"o": p.y_channels, "i": p.x_channels}
    made = of_y if result == "y" else of_x
    sizes |= {made: channels[made]} if p.is_integer else channels  # It needs whole sums.
    extras = [
        factors[result] if array.ndim > 1 else {0: made} if array.ndim else {}
        for array in arrays[2:]
    ]
    fused = len(call.epilogue.operands)

    def on_shard(own: ConvCall, a: Array, b: Array, *rest: Array) -> Array:
        groups = max(1, g.groups * a.shape[g.channel_axis] // p.shapes[0][g.channel_axis])
        own = replace(own, geometry=replace(own.geometry, groups=groups))
        return run(p.op, own, a, b, *rest[fused - len(own.epilogue.operands) :])

    def finish(sums: Array, *arrays: Array) -> Array:
        return call.epilogue.evaluate(sums, *arrays[2:][:fused])[0].astype(call.dtype)

    listed = [*(factors[name] for name in operands), *extras, factors[result]]
    sharing = Sharing(
        factors=[{axis: name for axis, name in own.items() if name in sizes} for own in listed],
        sizes=sizes,
        cuts={name: partial(_part, p, axis) for axis, name in enumerate(space.values())},
        unfused=(replace(call, dtype=p.sum_dtype, epilogue=IDENTITY), finish),
    )
    return on_shards(on_shard, call, arrays, p.shapes[2], sharing)


def _part(p: Problem, axis: int, call: ConvCall, own: range, has_zeros: bool) -> Part:
    """`own` are cells of the image for a data gradient, and otherwise windows."""
    g, is_adjoint = call.geometry, p.op == "data_grad"
    steps = g.window[axis], g.stride[axis], g.padding[axis][0]
    read = (windows_reading if is_adjoint else cells_read)(own, *steps)
    if p.is_integer or not has_zeros:  # Otherwise the devices at the ends are like the others.
        read = within(read, (g.grid if is_adjoint else g.size)[axis])
    part = g.part(axis, own, read) if is_adjoint else g.part(axis, read, own)
    is_causal = call.causal or (p.may_be_causal and call.algorithm is None)
    return Part(replace(call, geometry=part, causal=is_causal), {0: read})


def _result_shape(op: Op, call: ConvCall, *shapes: Ints) -> Ints:
    return call.problem(op, *(jax.ShapeDtypeStruct(shape, call.dtype) for shape in shapes)).shapes[
        2
    ]


def _vmapped(
    op: Op, call: ConvCall, arrays: Sequence[Array], axes: MappedAxes
) -> tuple[Array, int]:
    """Fold the mapped axis into the one that the result shares with the mapped operands."""
    g, names = call.geometry, ARRAYS[op]
    count = next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)
    unmapped = "".join(name for name, axis in zip(names, axes, strict=False) if axis is None)
    if unmapped in ("x", "y") and call.algorithm is not None:
        unmapped = ""  # A named algorithm may decline wider groups, but never more of them.
    # For each array, the axis to fold into and the number of groups that stay outside the fold.
    channels = (g.channel_axis, g.groups)
    outputs, inputs = (axes_of(call.weight_order, g.rank + 2)[letter][0] for letter in "OI")
    places = {
        "w": {"x": (0, 1), "y": (0, 1)},
        "x": {"y": channels, "w": (outputs, g.groups)},
        "y": {"x": channels, "w": (inputs, 1)},
        "": {"x": (g.channel_axis, 1), "y": (g.channel_axis, 1), "w": (outputs, 1)},
    }[unmapped]

    def fold(name: str, array: Array, mapped: int | None) -> Array:
        if name == unmapped:
            return array
        axis, outer = places[name]
        array = lax.broadcast(array, (count,)) if mapped is None else jnp.moveaxis(array, mapped, 0)
        array = jnp.moveaxis(split_axis(array, axis + 1, outer), 0, axis + 1)
        return lax.collapse(array, axis, axis + 3)

    if not unmapped:
        call = replace(call, geometry=replace(g, groups=count * g.groups))
    result = OPS[op](call, *map(fold, names, arrays, axes))
    axis, outer = places[names[2]]
    result = split_axis(split_axis(result, axis, outer), axis + 1, count)
    return lax.collapse(jnp.moveaxis(result, axis + 1, 0), axis + 1, axis + 3), 0


def _bilinear(op: Op) -> Callable[[jax.custom_vjp], LinearOp]:
    return lambda rule: LinearOp(
        rule, partial(_result_shape, op), partial(_vmapped, op), linear=(True, True)
    )


@_bilinear("conv")
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def conv(call: ConvCall, x: Array, w: Array) -> Array:
    return run("conv", call, x, w)


@_bilinear("data_grad")
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def data_grad(call: ConvCall, y: Array, w: Array) -> Array:
    return run("data_grad", call, y, w)


@_bilinear("weight_grad")
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def weight_grad(call: ConvCall, x: Array, y: Array) -> Array:
    return run("weight_grad", call, x, y)


OPS: dict[Op, LinearOp] = {"conv": conv, "data_grad": data_grad, "weight_grad": weight_grad}
Operands = tuple[Array, Array]


def _conv_backward(call: ConvCall, operands: Operands, dy: Array) -> Operands:
    x, w = operands
    return data_grad(call.like(x), dy, w), weight_grad(call.like(w), x, dy)


def _data_grad_backward(call: ConvCall, operands: Operands, dx: Array) -> Operands:
    y, w = operands
    return conv(call.like(y), dx, w), weight_grad(call.like(w), dx, y)


def _weight_grad_backward(call: ConvCall, operands: Operands, dw: Array) -> Operands:
    x, y = operands
    return data_grad(call.like(x), y, dw), conv(call.like(y), x, dw)


conv.defvjp(lambda call, x, w: (conv(call, x, w), (x, w)), _conv_backward)
data_grad.defvjp(lambda call, y, w: (data_grad(call, y, w), (y, w)), _data_grad_backward)
weight_grad.defvjp(lambda call, x, y: (weight_grad(call, x, y), (x, y)), _weight_grad_backward)
