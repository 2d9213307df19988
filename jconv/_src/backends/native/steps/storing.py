"""Where a kernel's sums go: straight to the result, or to scratch for a copy to finish."""

from jconv._src.backends.native.codegen.ir import dot
from jconv._src.backends.native.kernels.copies import AXES, Store
from jconv._src.backends.native.kernels.epilogues import Finish
from jconv._src.backends.native.kernels.tiles import DEPTH, WIDTH
from jconv._src.backends.native.steps.boxes import Box, in_whole_vectors, plan_transfer
from jconv._src.backends.native.steps.product import SUMMED, Form
from jconv._src.core.formula import IDENTITY
from jconv._src.core.geometry import Ints, ceil_div, with_item

MAX_WOVEN_PLANES = 8


class Output:
    def __init__(self, form: Form, tile: Ints) -> None:
        view, simd, target = form.view, form.simd, form.view.target
        self.form, lanes_axis = form, form.order[-1]
        cells = [
            min(n * s, size) for n, s, size in zip(tile, view.spreads, target.sizes, strict=False)
        ]
        # Vectors along the width need its phases apart, each in a plane of its own.
        self.planes = len(view.lines[-1].phases) if lanes_axis == WIDTH else 1
        spread = view.spreads[WIDTH] if lanes_axis == WIDTH else 1
        is_contiguous = target.strides[lanes_axis] == 1 or target.sizes[lanes_axis] == 1
        can_hold_sums = target.dtype == simd.dtype or tile[SUMMED] >= view.summed
        self.is_direct = is_contiguous and spread == 1 and can_hold_sums
        self.is_direct &= not form.joins_phases
        self.is_woven = is_contiguous and 1 < spread == self.planes <= MAX_WOVEN_PLANES
        counts = with_item(tuple(cells), WIDTH, ceil_div(cells[WIDTH], spread))
        if form.joins_phases:
            self.box = Box.packed(
                with_item(counts, WIDTH, tile[WIDTH] * view.spreads[WIDTH]), form.order
            )
        else:
            self.box = Box.packed(in_whole_vectors(counts, form.order, simd), form.order, simd)
        self.strides = target.strides if self.is_direct else self.box.strides
        self.spreads = with_item(view.spreads, WIDTH, view.spreads[WIDTH] // spread)
        self.stores = 1 if self.is_woven else self.planes
        self.transfer = plan_transfer(
            simd,
            target,
            self.box._replace(counts=tuple(cells) if self.is_woven else counts),
            is_load=False,
            steps=(1, 1, 1, 1, 1, 1 if self.is_woven else spread),
            shifted=(False,) * WIDTH + (spread > 1,),
            channel_strides=(view.made, 1, 0, 0, 0, 0) if view.problem.epilogue else (0,) * AXES,
        )

    @property
    def bytes(self) -> int:
        return (self.planes * self.box.size + self.form.simd.lanes) * self.form.simd.itemsize

    @property
    def cycles(self) -> float:
        if self.is_direct:
            return self.transfer.streaming_cycles
        weaving = self.is_woven * self.planes**2 * self.box.size / self.form.simd.lanes
        return self.stores * self.transfer.cycles + weaving

    @property
    def finish(self) -> Finish:
        """The kernel's."""
        if self.is_direct:
            return Finish(self.form.view.problem.epilogue, self.form.view.target.dtype)
        return Finish(IDENTITY, self.form.simd.dtype)

    def phase_offset(self, residues: Ints) -> int:
        across = self.box.size if self.planes > 1 else self.strides[WIDTH]
        return dot(residues, (*self.strides[DEPTH:WIDTH], across))

    def store(self) -> Store | None:
        epilogue, planes = self.form.view.problem.epilogue, self.planes if self.is_woven else 1
        return None if self.is_direct else self.transfer.store(epilogue, planes, self.box.size)
