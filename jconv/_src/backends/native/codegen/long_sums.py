"""Sum in blocks. A plain float32 sum of n like terms drifts by up to n * 1.5e-8 of its size."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jconv._src.backends.native.codegen.ir import Operand, Pointer, Type, Value, Variable
from jconv._src.backends.native.codegen.vectors import Simd
from jconv._src.core.problem import PRODUCTS_PER_BLOCK

FEW_BLOCKS = 16  # More are added up in float64.


class SumBlocks(NamedTuple):
    terms: int  # In one.
    dtype: str  # In which their totals are added.

    @classmethod
    def of(cls, terms: int, simd: Simd, most: int = PRODUCTS_PER_BLOCK) -> "SumBlocks | None":
        """None if one is enough."""
        if terms <= most or not simd.type.is_real:
            return None
        return cls(most, simd.dtype if terms <= FEW_BLOCKS * most else "float64")


class Aside(NamedTuple):
    """Where the finished blocks of a vector of sums are added up."""

    at: Pointer
    type: Type  # Of the vector.

    def clear(self) -> None:
        self.at.store(self.at.f.literal(self.type.of(self.at.element), 0))

    def _plus(self, value: Value) -> Value:
        return value.cast("fpext", self.at.element) + self.at.load(self.type.lanes)

    def add(self, block: Value) -> None:
        self.at.store(self._plus(block))

    def total(self, last_block: Value) -> Value:
        return self._plus(last_block).cast("fptrunc", self.type.element)


class LongSums:
    """Sets running totals aside whenever their block is full. Without blocks it writes no code."""

    def __init__(self, totals: Iterable[Variable], blocks: SumBlocks | None) -> None:
        self.blocks, self.pairs = blocks, []
        if blocks:
            for total in totals:
                aside = Aside(total.f.array(blocks.dtype, total.type.lanes), total.type)
                aside.clear()
                self.pairs.append((total, aside))
            self.room = total.f.variable(blocks.terms)

    def make_room(self, terms: int = 1) -> None:
        """Before this many terms are added to each total."""
        if self.blocks:
            with self.room.f.when(self.room.get() < terms):
                for total, aside in self.pairs:
                    aside.add(total.get())
                    total.set(0)
                self.room.set(self.blocks.terms)
            self.room.set(self.room.get() - terms)

    def ranges(self, count: Value) -> Iterator[tuple[Operand, Value]]:
        """The bounds of each block, for a loop that is too hot to count."""
        if not self.blocks:
            yield 0, count
            return
        for start in count.f.loop(0, count, self.blocks.terms):
            self.make_room(self.blocks.terms)
            yield start, count.f.minimum(start + self.blocks.terms, count)

    def close(self) -> None:
        """Leaves the whole sums in the totals."""
        for total, aside in self.pairs:
            total.set(aside.total(total.get()))
