"""Run the passes on each jaxpr of a program that holds work for them."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from inspect import isfunction
from math import inf
from typing import Any, NamedTuple

import jax

from jconv._src import options
from jconv._src.compat import hook, is_symbolic, jaxprs, marks
from jconv._src.compat.jaxprs import Atom, Equation, Jaxpr
from jconv._src.compat.marks import Marks, marks_of
from jconv._src.compat.primitives import Lowering
from jconv._src.graph.capture import CONVOLUTION, LAX_WORK, translation
from jconv._src.graph.dense import take_dense
from jconv._src.graph.fold import fold
from jconv._src.graph.graph import Graph
from jconv._src.graph.joins import take_joins
from jconv._src.graph.layouts import with_channels_last
from jconv._src.graph.maps import take_maps
from jconv._src.graph.means import take_means
from jconv._src.graph.memory import with_huge_pages
from jconv._src.graph.nodes import differs_from_lax, has_a_plan, product_of, sampling_of
from jconv._src.graph.packing import fold_packing, split_packing
from jconv._src.graph.partition import partition
from jconv._src.graph.resizes import RESIZE_WORK, is_resize, take_resizes
from jconv._src.primitives.packing import PACK, PACKED_LAYER

after_each_pass: list[Callable[[Graph], None]] = []  # The tests put the verifier here.
_is_enabled = False


@cache
def install() -> bool:
    """Have JAX run the compiler on every program. False, with one warning, if it cannot."""
    if hook.install(lambda jaxpr, lowerings: Compilation(lowerings).run(jaxpr)):
        return True
    warnings.warn(
        f"jconv does not know how JAX {jax.__version__} lowers a program, so enable() and "
        "accelerate leave every program as it is. jconv's own ops still work. Upgrade jconv.",
        stacklevel=4,
    )
    return False


def take_everything(is_enabled: bool) -> None:
    """Whether to take over programs for a CPU that are not marked as accelerated."""
    global _is_enabled
    if is_enabled != _is_enabled and install():
        _is_enabled = is_enabled
        jax.clear_caches()


def marked(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with its convolutions and poolings marked for the compiler to take over."""

    @wraps(function, updated=("__dict__",) if isfunction(function) else ())
    def run(*args: Any, **kwargs: Any) -> Any:
        if not install():
            return function(*args, **kwargs)
        with marks.marked(Marks(options.current.value, is_accelerated=True)):
            return function(*args, **kwargs)

    return run


class _Place(NamedTuple):
    """Of a jaxpr in its program."""

    marks: Marks
    calls: float  # Of kernels in one run of the program, if all lay here.
    in_loop: bool = False
    is_loop_body: bool = False
    in_resize: bool = False
    is_whole_program: bool = False
    steady_arguments: tuple[Atom, ...] = ()

    def known(self, own: Marks) -> options.Options:
        """The options of a node here that has these marks."""
        return own.options._replace(calls=self.calls, in_loop=self.in_loop)

    def within(self, node: Equation) -> "_Place":
        """That of a node's jaxprs."""
        name, own = node.primitive.name, marks_of(node, self.marks)
        length = node.params.get("length", 1)
        is_endless = name in ("while", "custom_linear_solve") or is_symbolic(length)
        repeats = inf if is_endless else max(1, length)
        loops = repeats > (node.params.get("unroll", 1) or repeats)
        return _Place(
            own,
            self.calls * repeats,
            self.in_loop or loops,
            loops,
            self.in_resize or is_resize(node),
        )


class Compilation:
    """Of one program, for all the platforms that it is lowered for."""

    def __init__(self, lowerings: Sequence[Lowering], computes: bool = True) -> None:
        """Unless it `computes`, constant weights are not packed yet."""
        self.lowerings, self._computes = lowerings, computes
        # For the result of each node that stays with lax: why, or jconv's node that lost to it.
        self.left: dict[Atom, str | Equation] = {}
        self._resizing: dict[Atom, options.Options] = {}  # By the results of a resize's nodes.
        self._accelerated: dict[Atom, options.Options] = {}  # By the results of all such nodes.
        self._compiled = cache(self._compile)
        self._calls_in = cache(self._count_calls)

    def run(self, jaxpr: Jaxpr) -> Jaxpr:
        if any(node.primitive in (PACK, PACKED_LAYER) for node in jaxprs.opened(jaxpr).eqns):
            return jaxpr  # It is a part of what `with_steady_arguments` made.
        place = self._place_of(jaxpr)
        if self._takes(jaxpr, place.marks):
            return self._run_passes(jaxpr, _Place(place.marks, 1, in_resize=True)).as_jaxpr()
        return self._compiled(jaxpr, place)

    def with_steady_arguments(self, jaxpr: Jaxpr, arguments: Sequence[Atom]) -> Graph:
        """With a node to pack each weight that follows from these arguments and the constants."""
        place = self._place_of(jaxpr)._replace(steady_arguments=tuple(arguments))
        return self._run_passes(jaxpr, place)

    def _place_of(self, program: Jaxpr) -> _Place:
        is_for_a_cpu = all(low.platform == "cpu" and not low.exporting for low in self.lowerings)
        outer = Marks(options.current.value, _is_enabled and is_for_a_cpu)
        return _Place(outer, max(1, self._calls_in(program, outer)), is_whole_program=True)

    @property
    def _takes_resizes(self) -> bool:
        """Only a kernel beats the products that they are."""
        return [(low.platform, low.exporting) for low in self.lowerings] == [("cpu", False)]

    def _takes(self, resize: Equation | Jaxpr, own: Marks) -> bool:
        """Whether it is a resize to take over."""
        return (
            own.is_accelerated and own.options.native and self._takes_resizes and is_resize(resize)
        )

    def _count_calls(self, jaxpr: Jaxpr, outer: Marks) -> int:
        """The convolutions, poolings and resizes to be taken over, with each loop's once."""
        return sum(self._calls_at(node, outer) for node in jaxprs.opened(jaxpr).eqns)

    def _calls_at(self, node: Equation, outer: Marks) -> int:
        if node.primitive.name in jaxprs.CONTROL_FLOW:
            own = marks_of(node, outer)
            inside = sum(self._calls_in(inner, own) for inner in jaxprs.inner_jaxprs(node))
            return inside + self._takes(node, own)
        is_work = node.primitive.name in LAX_WORK or bool(product_of(node) or sampling_of(node))
        return is_work and marks_of(node, outer).is_accelerated

    def _compile(self, jaxpr: Jaxpr, place: _Place) -> Jaxpr:
        has_work = self._calls_in(jaxpr, place.marks)
        return self._run_passes(jaxpr, place).as_jaxpr() if has_work else jaxpr

    def _run_passes(self, jaxpr: Jaxpr, place: _Place) -> Graph:
        capture = partial(Graph.rewritten, rule=partial(self._capture, place))
        passes: list[Callable[[Graph], Graph]] = [capture, fold, take_means]
        if self._takes_resizes:
            passes.append(partial(take_resizes, wanted=self._resizing, lowering=self.lowerings[0]))
        if len(self.lowerings) == 1:
            (lowering,), wanted = self.lowerings, self._accelerated
            passes += [
                partial(with_channels_last, notes=[wanted, self.left], lowering=lowering),
                partial(take_dense, wanted=wanted, lowering=lowering),
                partial(partition, lowering=lowering, is_loop=place.is_loop_body),
                partial(split_packing, lowering=lowering, arguments=place.steady_arguments),
                *[fold_packing] * (self._computes and not place.steady_arguments),
                partial(take_maps, wanted=wanted, lowering=lowering),
                partial(take_joins, wanted=wanted, lowering=lowering),
                *[partial(with_huge_pages, lowering=lowering)] * place.is_whole_program,
            ]
        graph = Graph.of(jaxpr)
        for run_pass in passes:
            graph = run_pass(graph)
            for check in after_each_pass:
                check(graph)
        return graph

    def _capture(self, place: _Place, graph: Graph, node: Equation) -> Sequence[Atom]:
        """Inline calls, so that neighbours meet, compile other bodies, and take over lax's work."""
        name = node.primitive.name
        own = marks_of(node, place.marks)
        if (
            node.outvars
            and own.is_accelerated
            and own.options.native
            and not marks.is_annotated(node)
        ):
            self._accelerated[node.outvars[0]] = known = place.known(own)
            if place.in_resize and name in RESIZE_WORK:
                self._resizing[node.outvars[0]] = known
        if (name not in jaxprs.CONTROL_FLOW and name not in LAX_WORK) or marks.is_annotated(node):
            return graph.add(node)
        inside = place.within(node)
        if body := jaxprs.plain_body(node):
            return graph.inline(body, node.invars, node, partial(self._capture, inside))
        if name in jaxprs.CONTROL_FLOW:
            return graph.add(jaxprs.with_inner_jaxprs(node, lambda j: self._compiled(j, inside)))
        if inside.marks.is_accelerated:
            with options.current(place.known(inside.marks)):
                return self._take_over(graph, node)
        return graph.add(node)

    def _take_over(self, graph: Graph, node: Equation) -> Sequence[Atom]:
        """A node stays as it is if jconv would only run lax's op in other words."""
        replacement, inputs = translation(graph, node)
        is_on_a_gpu = all(lowering.platform == "gpu" for lowering in self.lowerings)
        if is_on_a_gpu and node.primitive.name == CONVOLUTION and node.outvars[0].aval.ndim > 5:
            replacement = "no layer of over three axes is reported to be slow on a GPU"
        if isinstance(replacement, str):
            self.left[node.outvars[0]] = replacement
            return graph.add(node)
        body = jaxprs.trace_at(replacement, inputs, node)
        (own,) = (e for e in jaxprs.all_equations(body) if has_a_plan(e))
        if any(differs_from_lax(own, lowering) for lowering in self.lowerings):
            return graph.inline(body, inputs, node, Graph.add_flat)
        self.left[node.outvars[0]] = own
        return graph.add(node)
