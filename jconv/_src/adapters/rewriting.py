"""Replace the convolutions and poolings of a jaxpr by jconv's, at every depth."""

from functools import partial
from typing import Any

from jconv._src import options
from jconv._src.adapters.translation import translate
from jconv._src.adapters.windows import WINDOW_PRIMITIVES, translate_pooling
from jconv._src.compat import jaxprs
from jconv._src.compat.jaxprs import Atom, Equation, Jaxpr
from jconv._src.ops.explain import LEFT_TO_LAX
from jconv._src.options import Options
from jconv._src.primitives import layers
from jconv._src.primitives.biases import with_totals
from jconv._src.primitives.fusion import HEADS, fuse
from jconv._src.primitives.linear_op import PREFIX

_CONVOLUTION, _LAYER = "conv_general_dilated", PREFIX + "layer"
# A custom backward pass may hold anything.
_WORK = {_CONVOLUTION, *WINDOW_PRIMITIVES, *HEADS, _LAYER, "custom_vjp_call"}


def rewrite(settings: Options, jaxpr: Jaxpr) -> Jaxpr:
    if not _holds_work(jaxpr):
        return jaxpr
    return fuse(with_totals(_Translator(settings).rebuilt(jaxpr), settings), layers.layer)


def _holds_work(jaxpr: Jaxpr) -> bool:
    return any(equation.primitive.name in _WORK for equation in jaxprs.all_equations(jaxpr))


def convolutions_of(jaxpr: Jaxpr) -> Jaxpr:
    """For a jaxpr of one of lax's own functions. What is left of it is not reported."""
    return _Translator(options.current.value, reports=False).rebuilt(jaxpr)


class _Translator(jaxprs.Flattener):
    def __init__(self, settings: Options, reports: bool = True) -> None:
        super().__init__()
        self.settings, self.reports = settings, reports

    def add(self, equation: Equation) -> list[Atom]:
        name = equation.primitive.name
        is_work = name in _WORK or any(map(_holds_work, jaxprs.inner_jaxprs(equation)))
        if not is_work or name in HEADS or jaxprs.plain_body(equation) is not None:
            return super().add(equation)
        if name == _LAYER:  # More may follow it than it has fused.
            call = equation.params["call"]
            if call.epilogue.dequantizes:
                return self.keep(equation)
            return self.call(partial(layers.unfused, call), equation.invars, equation)
        settings = options.named_in(jaxprs.scope_of(equation)) or self.settings
        if name != _CONVOLUTION and name not in WINDOW_PRIMITIVES:
            return self.keep(jaxprs.with_inner_jaxprs(equation, partial(rewrite, settings)))
        with options.current(settings):
            function, operands = self._translated(equation)
            if callable(function):
                return self.call(function, operands, equation)
        return self.keep(
            jaxprs.in_scope(equation, LEFT_TO_LAX.format(function)) if self.reports else equation
        )

    def _translated(self, equation: Equation) -> tuple[Any, list[Atom]]:
        params, result = equation.params, equation.outvars[0].aval
        if equation.primitive.name != _CONVOLUTION:
            types = [atom.aval for atom in equation.invars]
            return translate_pooling(
                equation.primitive.name, params, types, result
            ), equation.invars
        # jconv reads a kernel in any order, so it need not be transposed or reversed first.
        (lhs, rhs), numbers, is_reversed = equation.invars, params["dimension_numbers"], False
        while (source := self.producer(rhs)) is not None:
            spec = numbers.rhs_spec
            if source.primitive.name == "transpose":
                spec = tuple(source.params["permutation"][axis] for axis in spec)
                if spec[2:] != tuple(range(spec[2], spec[2] + len(spec) - 2)):
                    break
                numbers = numbers._replace(rhs_spec=spec)
            elif source.primitive.name == "rev" and set(source.params["dimensions"]) == set(
                spec[2:]
            ):
                is_reversed = not is_reversed
            else:
                break
            (rhs,) = source.invars
        params = params | {"dimension_numbers": numbers}
        return translate(params, lhs.aval, rhs.aval, result, is_reversed), [lhs, rhs]
