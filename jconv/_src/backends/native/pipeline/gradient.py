"""The tasks of a weight gradient.

A task makes one block of the gradient, from one part of the positions. The parts are added up in
a second stage, in a fixed order. Their number does not depend on the threads, so neither do the
result's bits.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import inf, prod
from typing import Self

from jconv._src.backends.native.codegen.ir import Operand, Pointer, Value, dot, unravel
from jconv._src.backends.native.codegen.routine import (
    RESULT,
    SCRATCH,
    SECOND,
    Body,
    Child,
    Routine,
    Static,
)
from jconv._src.backends.native.codegen.vectors import LINE_BYTES, Simd
from jconv._src.backends.native.kernels.epilogues import Finish
from jconv._src.backends.native.kernels.prefetch import clear_lines
from jconv._src.backends.native.kernels.tiles import BATCH, CHANNEL, DEPTH, GROUP
from jconv._src.backends.native.pipeline.products import ProductSchedule
from jconv._src.backends.native.pipeline.search import Step, elapsed
from jconv._src.backends.native.runtime.program import Program, Stage
from jconv._src.backends.native.steps.boxes import Box, in_whole_vectors, plan_transfer
from jconv._src.backends.native.steps.product import SUMMED, Form, Layouts
from jconv._src.backends.native.steps.staging import Loader, Staging
from jconv._src.backends.native.steps.tiling import Tiling
from jconv._src.core import rates
from jconv._src.core.formula import IDENTITY
from jconv._src.core.geometry import Ints, ceil_div, round_up, with_item


@dataclass(frozen=True)
class Gather(Routine):
    """Adds up the parts of one panel, and writes it to the result."""

    simd: Static[Simd]
    store: Child
    parts: int
    part_bytes: int
    size: int

    def emit(self, f: Body, first: Pointer, origin: Pointer) -> None:
        lanes, total = self.simd.lanes, first.to(self.simd.dtype)
        for part in f.loop(1, self.parts):
            other = (first + part * self.part_bytes).to(self.simd.dtype)
            for at in f.loop(0, self.size, lanes):
                (total + at).store((total + at).load(lanes) + (other + at).load(lanes))
        self.store(f.buffer(RESULT), first, origin)


@dataclass(frozen=True)
class Blocks:
    """The gradient's blocks: each has some groups, made channels and summed channels."""

    tiling: Tiling
    gather: Child
    parts: int
    panel: int
    panel_bytes: int
    sums_bytes: int  # Of the packed sums, at the start of a panel's scratch.

    def index(self, block: Value) -> list[Value]:
        grid = self.tiling.grid
        return unravel(block, (grid[GROUP], grid[CHANNEL], grid[SUMMED]))

    def panels(self) -> Operand:
        return ceil_div(self.tiling.tile[CHANNEL], self.panel)

    def shared(self, f: Body, task: Value, panel: Value) -> Pointer:
        return f.buffer(SCRATCH) + (task * self.panels() + panel) * self.sums_bytes

    def finish(self, f: Body, sums: Pointer, index: Sequence[Value], panel: Value) -> None:
        tile = self.tiling.tile
        group, made, summed = map(operator.mul, index, (tile[GROUP], tile[CHANNEL], tile[SUMMED]))
        self.gather(sums, f.words([group, made + panel * self.panel, summed, 0, 0, 0]))


@dataclass(frozen=True)
class AddParts(Routine):
    blocks: Blocks

    def emit(self, f: Body, task: Value) -> None:
        blocks = self.blocks
        block, panel = unravel(task, (0, blocks.panels()))
        blocks.finish(f, blocks.shared(f, block * blocks.parts, panel), blocks.index(block), panel)


@dataclass(frozen=True)
class Gradient(Routine):
    blocks: Blocks
    loader: Loader
    load: Child | None  # Of the target, one panel at a time.
    target_lines: Child
    prefetched_lines: int  # At most.
    target_bytes: int  # Of a panel.
    array_bytes: Ints  # The target's own strides.
    kernel: Child
    prepare: Child | None
    scratch: Ints  # The offsets of the window, the sums, the target and the workspace.

    def emit(self, f: Body, task: Value) -> None:
        blocks, tiling = self.blocks, self.blocks.tiling
        staged, sums, target, workspace = (f.private + offset for offset in self.scratch)
        block, part = unravel(task, (0, blocks.parts))
        group, made, share = index = blocks.index(block)
        channel, tiles = share * tiling.tile[SUMMED], prod(tiling.grid[BATCH:SUMMED])
        first, end = (tiles * n // blocks.parts for n in (part, part + 1))
        sums.clear(blocks.panels() * blocks.panel_bytes)
        for number in f.loop(first, end):
            position = unravel(number, tiling.grid[BATCH:SUMMED])
            origin, extent = tiling.place(f, [group, made, *position])
            source = self.loader.fetch(f, staged, [origin[GROUP], channel, *origin[BATCH:]])
            factors = self._fetch_target(f, target, origin, extent[CHANNEL])
            summed = tiling.summed_from(f, channel)
            self._list_next(f, task, number + 1, end)
            self.kernel(source, sums, factors, workspace, origin, extent, summed, (0, 0))
        for n in f.loop(0, blocks.panels()):
            panel = sums + n * blocks.panel_bytes
            if self.prepare is not None:
                self.prepare(panel, blocks.panel)
            f.choose(
                blocks.parts > 1,
                partial(f.invoke, "memcpy", blocks.shared(f, task, n), panel, blocks.sums_bytes),
                partial(blocks.finish, f, panel, index, n),
            )

    def _fetch_target(self, f: Body, to: Pointer, origin: Sequence[Value], made: Value) -> Pointer:
        if self.load is None:
            return f.buffer(SECOND) + dot(origin, self.array_bytes)
        for n in f.loop(0, ceil_div(made, self.blocks.panel)):
            corner = with_item(tuple(origin), CHANNEL, origin[CHANNEL] + n * self.blocks.panel)
            self.load(f.buffer(SECOND), to + n * self.target_bytes, f.words(corner))
        return to

    def _list_next(self, f: Body, task: Value, number: Value, end: Value) -> None:
        """List what the next tile reads, if this worker gets the next task too."""
        blocks, tiling = self.blocks, self.blocks.tiling
        clear_lines(f, self.prefetched_lines)
        with f.when(self.prefetched_lines > 0):
            group, made, share = blocks.index((task + f.word(number >= end)) // blocks.parts)
            position = unravel(number, (0, *tiling.grid[BATCH:SUMMED]))[1:]
            origin, _ = tiling.place(f, [group, made, *position])
            self.loader.list_lines(f, [origin[GROUP], share * tiling.tile[SUMMED], *origin[BATCH:]])
            self.target_lines(f.buffer(SECOND), f.words(origin))


class GradientSchedule(ProductSchedule):
    def __init__(self, form: Form, tile: Ints, parts: int | None = None) -> None:
        super().__init__(form, tile)
        view, simd, padded = form.view, form.simd, form.padded(tile)[:SUMMED]
        self.staging = Staging(form.needs, with_item(padded, CHANNEL, tile[SUMMED]))
        counts = in_whole_vectors(with_item(padded, CHANNEL, self.panel), form.order, simd)
        self.target = Box.packed(counts, form.order, simd)
        self.loading = plan_transfer(simd, view.target, self.target, is_load=True)
        self.weights = self.weight_box(view.weight.sizes[DEPTH:])
        self.storing = plan_transfer(simd, view.weight, self.weights, is_load=False)
        self.sums_bytes = round_up((self.weights.size + simd.lanes) * simd.itemsize, LINE_BYTES)
        panel_bytes = form.panel_size(self.weights, tile) * simd.itemsize
        self.panel_bytes = max(self.sums_bytes, round_up(panel_bytes, LINE_BYTES))
        self.blocks = self.grid[GROUP] * self.grid[CHANNEL] * self.grid[SUMMED]
        self.tiles = prod(self.grid[BATCH:SUMMED])
        self.scratch_sizes = [
            self.staging.bytes,
            self.panels * self.panel_bytes,
            self.panels * self.target.size * simd.itemsize,
            form.workspace_bytes(tile, self.staging),
        ]
        loading = self.loading.streaming_cycles if form.in_place else self.loading.cycles
        visits, panels = self.blocks * self.tiles, self.blocks * self.panels
        self._unparted_steps = [
            Step(self.staging.name, self.staging.box.counts, visits * self.staging.cycles),
            Step("load cotangent", self.target.counts, visits * self.panels * loading),
            Step("multiply", tile, self.kernel_cycles),
            Step("store", self.weights.counts, panels * self.storing.cycles),
        ]
        self._unparted_cycles = self.overhead + sum(step.cycles for step in self._unparted_steps)
        self._fixed_parts = parts
        self.parts = parts or self._most_parts(1)

    def time(self, workers: int) -> float:
        """The tile is the same on every machine, so one with many threads counts for a little."""
        many = elapsed(self.cycles, self.blocks * self.tiles, rates.MANY_WORKERS)
        return super().time(workers) + many / 8

    def with_tile(self, tile: Ints) -> Self:
        return type(self)(self.form, tile, self._fixed_parts)

    def _lacks_tasks(self, parts: int) -> bool:
        """Whether a large layer would have too few, however finely its channels were cut."""
        blocks = prod(map(ceil_div, self.view.sizes[:BATCH], self.form.units)) * self.grid[SUMMED]
        return self.cycles >= rates.LARGE_CYCLES and blocks * parts < rates.MANY_WORKERS

    def _in_enough_parts(self) -> Self:
        """The same on every machine, since the positions cannot be cut later."""
        halves = list(self.halves(range(BATCH, SUMMED)))
        if halves and self._lacks_tasks(self.tiles):
            return min(halves, key=lambda half: half.time(rates.USUAL_WORKERS))._in_enough_parts()
        parts = self._most_parts(rates.PARALLEL_SLACK)
        parts = self._most_parts(inf) if self._lacks_tasks(parts) else parts
        return type(self)(self.form, self.tile, parts)

    def for_this_machine(self) -> Self:
        fixed = self._in_enough_parts()
        threads = self.form.cpu.threads
        return fixed.refined(threads, range(BATCH)) if threads > rates.USUAL_WORKERS else fixed

    def _adding_cycles(self, parts: int) -> float:
        sharing = 3 * self.sums_bytes / rates.BYTES_PER_CYCLE if parts > 1 else 0
        per_panel = self.panel_bytes / LINE_BYTES + self.form.prepare_cycles(self.tile) + sharing
        return self.blocks * parts * self.panels * per_panel

    def _most_parts(self, slack: float) -> int:
        room = rates.MAX_SHARED_BYTES // (self.blocks * self.panels * self.sums_bytes)
        most = max(1, min(self.tiles, room, ceil_div(rates.MANY_WORKERS, self.blocks)))
        counts = {min(most, 1 << n) for n in range(most.bit_length() + 1)}
        times = {
            n: elapsed(
                self._unparted_cycles + self._adding_cycles(n), self.blocks * n, rates.USUAL_WORKERS
            )
            for n in counts
        }
        return max(n for n, time in times.items() if time <= slack * min(times.values()))

    @property
    def tasks(self) -> int:
        return self.blocks * self.parts

    @property
    def overhead(self) -> float:
        return self.blocks * self.tiles * rates.TASK_CYCLES

    def steps(self) -> list[Step]:
        part = self.parts, *self.weights.counts
        return [*self._unparted_steps, Step("add parts", part, self._adding_cycles(self.parts))]

    @property
    def cached_bytes(self) -> int:
        window, _, target, _ = self.scratch_sizes
        return self.private_bytes + (window + target) * bool(self.prefetched_lines)

    @property
    def private_bytes(self) -> int:
        return sum(self.scratch_sizes)

    def program(self) -> Program:
        view, form, simd, parts = self.view, self.form, self.simd, self.parts
        layouts = Layouts(
            tile=self.tile,
            staging=self.staging,
            weights=self.weights,
            first_taps=(0, 0, 0),
            panel_stride=self.panel_bytes // simd.itemsize,
            target_strides=(view.target if form.in_place else self.target).strides,
            target_panel_stride=self.target.size,
            phase_offset=lambda residues: 0,
            finish=Finish(IDENTITY, simd.dtype),
        )
        tiling = Tiling(view.target.sizes, view.spreads, self.tile, self.grid, view.summed)
        part_bytes, tasks = self.panels * self.sums_bytes, self.blocks * parts
        gather = Gather(simd, self.storing.store(), parts, part_bytes, self.weights.size)
        blocks = Blocks(tiling, gather, parts, self.panel, self.panel_bytes, self.sums_bytes)
        private = self.private_space()
        gradient = Gradient(
            blocks=blocks,
            loader=self.staging.loader(),
            load=None if form.in_place else self.loading.load(),
            array_bytes=view.target.byte_strides,
            target_lines=self.lines_of_all_panels(view.target, self.target),
            prefetched_lines=self.prefetched_lines,
            target_bytes=self.target.size * simd.itemsize,
            kernel=form.kernel(layouts),
            prepare=form.prepare(layouts),
            scratch=tuple(map(private.take, self.scratch_sizes)),
        )
        additions = self.blocks * self.panels * (parts > 1)
        stages = Stage(tasks, gradient), Stage(additions, AddParts(blocks))
        return Program(stages, tasks * part_bytes * (parts > 1), private.size, self.workers)
