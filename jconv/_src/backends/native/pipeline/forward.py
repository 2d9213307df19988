"""The tasks of a convolution or a data gradient.

A task makes one tile of the target. For each share of the summed channels it stages the source's
window and calls the kernel, which writes straight to the result if it has that layout and dtype.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from math import inf, prod
from typing import Self

from jconv._src.backends.native.codegen.ir import Pointer, Value, dot, unravel
from jconv._src.backends.native.codegen.routine import (
    EXTRAS,
    FIRST,
    RESULT,
    SCRATCH,
    SECOND,
    Body,
    Child,
    Routine,
)
from jconv._src.backends.native.codegen.vectors import LINE_BYTES
from jconv._src.backends.native.kernels.dequantize import Dequantize
from jconv._src.backends.native.kernels.prefetch import clear_lines, list_range
from jconv._src.backends.native.kernels.product import MAX_VECTORS
from jconv._src.backends.native.kernels.tiles import BATCH, CHANNEL, GROUP, WIDTH
from jconv._src.backends.native.pipeline.products import ProductSchedule
from jconv._src.backends.native.pipeline.search import Step
from jconv._src.backends.native.runtime.program import Program, Stage
from jconv._src.backends.native.steps.boxes import plan_transfer
from jconv._src.backends.native.steps.packing import Packer, PackWeights
from jconv._src.backends.native.steps.product import SUMMED, Form, Layouts
from jconv._src.backends.native.steps.staging import Loader, Staging
from jconv._src.backends.native.steps.storing import Output
from jconv._src.backends.native.steps.tiling import Tiling
from jconv._src.core import rates
from jconv._src.core.geometry import Ints, ceil_div, round_up, with_item


class WeightSource(IntEnum):
    """Where a kernel finds its weights."""

    PRIVATE = 0  # Each task packs its own.
    SHARED = 1  # A first stage packs them all.
    IN_PLACE = 2
    PREPARED = 3  # The operand is packed already, by a program of its own.


@dataclass(frozen=True)
class Forward(Routine):
    tiling: Tiling
    loader: Loader
    packer: Packer
    weights_from: int  # A WeightSource.
    weight_bytes: Ints  # The weight's own strides.
    prefetches_weights: int
    streamed_weight_bytes: int  # Of a pass, if they are shared and too many to stay in cache.
    kernel: Child
    store: Child | None
    target_lines: Child
    prefetched_lines: int  # At most.
    stores: int  # One for each phase of the width that the store does not weave itself.
    plane_bytes: int
    target_bytes: Ints  # The result's strides.
    scratch: Ints  # The offsets of the window, the weights, the sums and the workspace.

    def emit(self, f: Body, task: Value) -> None:
        tiling = self.tiling
        staged, packed, sums, workspace = (f.private + offset for offset in self.scratch)
        index = unravel(task, tiling.grid[:SUMMED])
        origin, extent = tiling.place(f, index)
        corner = list(map(operator.mul, origin, tiling.spreads))
        target = sums if self.store else f.buffer(RESULT) + dot(corner, self.target_bytes)
        for share in f.loop(0, tiling.grid[SUMMED]):
            channel = share * tiling.tile[SUMMED]
            source = self.loader.fetch(f, staged, [origin[GROUP], channel, *origin[BATCH:]])
            with f.when(f.word(self.weights_from).equals(WeightSource.PRIVATE)):
                for n in f.loop(0, ceil_div(extent[CHANNEL], self.packer.panel)):
                    to, made = packed + n * self.packer.panel_bytes, n * self.packer.panel
                    self.packer.pack(
                        f.buffer(SECOND), to, origin[GROUP], origin[CHANNEL] + made, channel
                    )
            shared = self._shared(f, index[GROUP] * tiling.grid[SUMMED] + share, origin[CHANNEL])
            own = f.buffer(SECOND) + dot([*origin[:BATCH], channel], self.weight_bytes)
            weights = f.words([packed, shared, own, shared])[self.weights_from]
            ending = share < 1, share + 1 >= tiling.grid[SUMMED]
            summed = tiling.summed_from(f, channel)
            self._list_next(f, task, share, corner)
            self.kernel(source, weights, target, workspace, origin, extent, summed, ending)
        if self.store is not None:
            for n in f.loop(0, self.stores):
                start = f.words([*corner[:WIDTH], corner[WIDTH] + n])
                self.store(f.buffer(RESULT), sums + n * self.plane_bytes, start)

    def _list_next(self, f: Body, task: Value, share: Value, corner: Sequence[Value]) -> None:
        """List what is touched after this pass's kernel, if this worker gets the next task too."""
        tiling, packer = self.tiling, self.packer
        clear_lines(f, self.prefetched_lines)
        task, share = unravel(task * tiling.grid[SUMMED] + share + 1, (0, tiling.grid[SUMMED]))
        with f.when(self.prefetched_lines > 0):
            index = unravel(task, tiling.grid[:SUMMED])
            origin, _ = tiling.place(f, index)
            channel = share * tiling.tile[SUMMED]
            self.loader.list_lines(f, [origin[GROUP], channel, *origin[BATCH:]])
            with f.when(share < 1):
                start = corner if self.store else list(map(operator.mul, origin, tiling.spreads))
                self.target_lines(f.buffer(RESULT), f.words(start))
            with f.when(self.prefetches_weights > 0):
                packer.list_lines(f, origin[GROUP], origin[CHANNEL], channel)
            with f.when(self.streamed_weight_bytes > 0):
                weights = self._shared(
                    f, index[GROUP] * tiling.grid[SUMMED] + share, origin[CHANNEL]
                )
                list_range(f, weights, weights + self.streamed_weight_bytes)

    def _shared(self, f: Body, row: Value, made: Value) -> Pointer:
        panel = row * ceil_div(self.packer.made, self.packer.panel) + made // self.packer.panel
        is_prepared = f.word(self.weights_from).equals(WeightSource.PREPARED)
        return f.buffer(f.where(is_prepared, SECOND, SCRATCH)) + panel * self.packer.panel_bytes


class ForwardSchedule(ProductSchedule):
    def __init__(self, form: Form, tile: Ints) -> None:
        super().__init__(form, tile)
        view, simd = form.view, form.simd
        counts = with_item(form.padded(tile)[:SUMMED], CHANNEL, tile[SUMMED])
        self.staging = Staging(form.needs, counts)
        self.output = Output(form, tile)
        live = [line.live for line in view.lines[1:]]
        self.first_taps = tuple(taps.start for taps in live)
        self.weights = self.weight_box(tuple(map(len, live)))
        self.packing = plan_transfer(simd, view.weight, self.weights, is_load=True)
        size = form.panel_size(self.weights, tile) + form.units[CHANNEL] + MAX_VECTORS * simd.lanes
        self.panel_bytes = round_up(size * simd.itemsize, LINE_BYTES)
        self.all_panels = self.grid[GROUP] * self.grid[SUMMED] * ceil_div(view.made, self.panel)
        self.workspace_bytes = form.workspace_bytes(tile, self.staging)
        self.weights_from = min(WeightSource, key=self._packing_cycles)
        self.are_weights_shared = self.weights_from == WeightSource.SHARED
        self.prepared_bytes = (
            self.all_panels * self.panel_bytes * (self.weights_from == WeightSource.PREPARED)
        )

    def _packing_cycles(self, source: WeightSource) -> float:
        uses, cache = prod(self.grid[BATCH:SUMMED]), self.form.cpu.cache_bytes
        once = self.packing.cycles + self.form.prepare_cycles(self.tile)
        stream = self.panel_bytes / rates.CACHED_BYTES_PER_CYCLE
        if source == WeightSource.PRIVATE:
            spills = min(1, self.panels * self.panel_bytes / cache)
            return self.all_panels * uses * (once + 2 * stream * spills)
        reads = uses if self._streams_weights else min(uses, rates.USUAL_WORKERS)
        if source == WeightSource.PREPARED:
            if not self.view.problem.is_steady:
                return inf
            # Winograd's are larger than the caller's, and that much more comes from memory.
            grown = self.panel_bytes - self.weights.size * self.simd.itemsize
            return self.all_panels * (reads * stream + grown / rates.STREAMED_BYTES_PER_CYCLE)
        if source == WeightSource.IN_PLACE:
            if not self.form.reads_weights_in_place:
                return inf
            stalls = self.form.unpacked_slowdown * self.kernel_cycles
            return self.all_panels * reads * self.packing.memory_cycles + stalls
        if self.all_panels * self.panel_bytes > rates.MAX_SHARED_BYTES:
            return inf
        waiting = once * (rates.USUAL_WORKERS - 1)  # For the stage to end.
        return waiting + self.all_panels * (once + rates.TASK_CYCLES + (4 + reads) * stream)

    @property
    def _streams_weights(self) -> bool:
        """Whether they are too many to stay in a core's cache."""
        return self.all_panels * self.panel_bytes > self.form.cpu.cache_bytes / 2

    @cached_property
    def tasks(self) -> int:
        return prod(self.grid[:SUMMED])

    def steps(self) -> list[Step]:
        name = {"IN_PLACE": "read weights", "PREPARED": "read packed"}.get(
            self.weights_from.name, "pack weights"
        )
        return [
            Step(name, self.weights.counts, self._packing_cycles(self.weights_from)),
            Step(self.staging.name, self.staging.box.counts, prod(self.grid) * self.staging.cycles),
            Step("multiply", self.tile, self.kernel_cycles),
            Step("store", self.output.box.counts, self.tasks * self.output.cycles),
        ]

    @property
    def overhead(self) -> float:
        """Workers that share out the positions read and overwrite what they wrote themselves."""
        p = self.view.problem
        if prod(self.grid[:BATCH]) == 1 or not (p.geometry.channels_last or p.batch > 1):
            return super().overhead
        data = (prod(p.shapes[0]) + prod(p.shapes[2])) * self.simd.itemsize
        cached = min(data, rates.USUAL_WORKERS * self.cpu.cache_bytes)
        return super().overhead + cached / rates.CROSSING_BYTES_PER_CYCLE

    @property
    def cached_bytes(self) -> int:
        weights = min(self.panel_bytes, self.form.cpu.cache_bytes // 4)  # More are only streamed.
        data = (self.staging.bytes + self.output.bytes) * (2 if self.prefetched_lines else 1)
        return data + weights + self.workspace_bytes

    def _scratch_sizes(self) -> list[int]:
        return [
            0 if self.staging.in_place else self.staging.bytes,
            self.panels * self.panel_bytes * (self.weights_from == WeightSource.PRIVATE),
            0 if self.output.is_direct else self.output.bytes,
            self.workspace_bytes,
        ]

    @property
    def private_bytes(self) -> int:
        return sum(self._scratch_sizes())

    def for_this_machine(self) -> Self:
        threads = self.form.cpu.threads
        return self.refined(threads, range(SUMMED)) if threads > rates.USUAL_WORKERS else self

    def _packer(self, layouts: Layouts) -> Packer:
        view, (counts, strides, _) = self.view, self.weights
        dequantize = None
        if view.weight.dtype in ("int8", "uint8"):
            lanes_axis, along = min(self.form.order[-1], 2), (*strides[:2], strides[-1])
            buffer = EXTRAS + len(view.problem.epilogue.operands)
            dequantize = Dequantize(
                self.simd, lanes_axis, along, (view.made, 1), prod(counts[3:]), buffer
            )
        return Packer(
            load=self.packing.load(),
            lines=self.lines_of_all_panels(view.weight, self.weights),
            dequantize=dequantize,
            prepare=self.form.prepare(layouts),
            first_taps=self.first_taps,
            sizes=view.weight.sizes[:3],
            counts=counts[:3],
            panel_bytes=self.panel_bytes,
        )

    def _layouts(self) -> Layouts:
        output, size = self.output, self.simd.itemsize
        return Layouts(
            tile=self.tile,
            staging=self.staging,
            weights=self.weights,
            first_taps=self.first_taps,
            panel_stride=self.panel_bytes // size,
            target_strides=tuple(map(operator.mul, output.strides, output.spreads)),
            target_panel_stride=self.panel * output.strides[CHANNEL],
            phase_offset=output.phase_offset,
            finish=output.finish,
        )

    @property
    def _tiling(self) -> Tiling:
        view = self.view
        return Tiling(view.target.sizes, view.spreads, self.tile, self.grid, view.summed)

    def packing_program(self) -> Program:
        """From the weight to the prepared operand."""
        routine = PackWeights(self._packer(self._layouts()), self._tiling, FIRST, RESULT)
        return Program([Stage(self.all_panels, routine)], 0, 0, self.workers)

    def program(self) -> Program:
        view, form, output, size = self.view, self.form, self.output, self.simd.itemsize
        layouts, tiling = self._layouts(), self._tiling
        in_place = self.weights_from == WeightSource.IN_PLACE
        if in_place:
            own = self.weights._replace(strides=view.weight.strides)
            layouts = layouts._replace(weights=own, first_taps=(0, 0, 0), panel_stride=self.panel)
        packer = self._packer(layouts)
        private = self.private_space()
        is_streamed = bool(self.prepared_bytes) or (
            self.are_weights_shared and self._streams_weights
        )
        is_reused = in_place and not self._streams_weights and prod(self.grid[BATCH:SUMMED]) > 1
        forward = Forward(
            tiling=tiling,
            loader=self.staging.loader(),
            packer=packer,
            weights_from=int(self.weights_from),
            weight_bytes=view.weight.byte_strides[:3],
            prefetches_weights=int(
                not (self.are_weights_shared or self.prepared_bytes or is_reused)
            ),
            streamed_weight_bytes=self.panels * self.panel_bytes * is_streamed,
            kernel=form.kernel(layouts),
            store=output.store(),
            target_lines=output.transfer.lines(),
            prefetched_lines=self.prefetched_lines,
            stores=output.stores,
            plane_bytes=output.box.size * size,
            target_bytes=view.target.byte_strides,
            scratch=tuple(map(private.take, self._scratch_sizes())),
        )
        shared = self.all_panels * self.are_weights_shared
        stages = (
            Stage(shared, PackWeights(packer, tiling, SECOND, SCRATCH)),
            Stage(self.tasks, forward),
        )
        return Program(stages, shared * self.panel_bytes, private.size, self.workers)
