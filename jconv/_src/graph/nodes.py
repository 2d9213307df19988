"""What the compiler knows of the nodes that are jconv's own."""

from dataclasses import replace
from typing import Any

from jconv._src.compat.jaxprs import Atom, Equation
from jconv._src.compat.primitives import Lowering
from jconv._src.core.plan import Plan
from jconv._src.core.target import Target
from jconv._src.planning.choice import is_surely_native
from jconv._src.planning.targets import target_of
from jconv._src.primitives.convolutions import OPS, ConvCall
from jconv._src.primitives.linear_op import PREFIX
from jconv._src.primitives.packing import PACKED_LAYER, PackedCall
from jconv._src.primitives.pooling import PoolCall
from jconv._src.primitives.quantized import QuantizedCall
from jconv._src.primitives.regions import Product, Region
from jconv._src.primitives.sampling import SamplingCall


def product_of(node: Equation) -> Product | None:
    """The convolution that a node runs, with all that is fused into it."""
    call = node.params.get("call")
    if node.primitive is PACKED_LAYER:
        return node.params["call"].layer
    if isinstance(call, Region):
        return call.whole if isinstance(call.whole, Product) else None
    if not isinstance(call, ConvCall):
        return None
    op: Any = node.primitive.name.removeprefix(PREFIX)
    return Product(op if op in OPS else call.forward_op, call)


def weight_of(node: Equation) -> list[Atom]:
    """Of a product. One of integers comes with its zero point."""
    return (
        node.invars[1:4:2]
        if isinstance(node.params.get("call"), QuantizedCall)
        else node.invars[1:2]
    )


def size_in_bytes(atom: Atom) -> int:
    return atom.aval.size * atom.aval.dtype.itemsize if hasattr(atom.aval, "size") else 0


def operand_types(node: Equation) -> list[Any]:
    """Of a convolution, before any packing."""
    call = node.params["call"]
    return [*call.types[:2]] if isinstance(call, PackedCall) else [a.aval for a in node.invars[:2]]


def sampling_of(node: Equation) -> SamplingCall | None:
    """Likewise, for a resampling, a warp or an unpooling."""
    call = node.params.get("call")
    call = call.whole if isinstance(call, Region) else call
    return call if isinstance(call, SamplingCall) else None


def target_at(node: Equation, lowering: Lowering) -> Target:
    return target_of(lowering.at(node))


def is_native(node: Equation, lowering: Lowering) -> bool:
    if product := product_of(node):
        call, target = product.call, target_at(node, lowering)
        problem = replace(call, target=target).problem(product.op, *operand_types(node))
        if is_surely_native(problem, target, call.algorithm, call.options):
            return True
    plan = plan_of(node, lowering)
    return plan is not None and plan.backend == "native"


def differs_from_lax(node: Equation, lowering: Lowering) -> bool:
    """XLA's other forms do not count among several devices, where they might gather an array."""
    if is_native(node, lowering):
        return True
    here = lowering.at(node)
    is_whole = here.knows_shards and not here.partitioned
    return is_whole and getattr(plan_of(node, lowering), "algorithm", "lax") != "lax"


def has_a_plan(node: Equation) -> bool:
    return isinstance(node.params.get("call"), ConvCall | PoolCall | SamplingCall)


def plan_of(node: Equation, lowering: Lowering) -> Plan | None:
    """The one that it will get when it is lowered, if it is one of jconv's ops that have plans."""
    types = [atom.aval for atom in node.invars]
    if product := product_of(node):
        layer = replace(product.call, target=target_at(node, lowering))
        return layer.plan(layer.problem(product.op, *operand_types(node)))
    if sampling := sampling_of(node):
        sampling = replace(sampling, target=target_at(node, lowering))
        return sampling.plan(sampling.problem(*types[: sampling.arity]))
    if isinstance(call := node.params.get("call"), PoolCall):
        pooling = replace(call, target=target_at(node, lowering))
        return pooling.plan(pooling.problem(types[0].shape))
    return None
