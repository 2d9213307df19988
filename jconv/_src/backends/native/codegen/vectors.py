"""Vectors of any width: partial loads and stores, conversions and shuffles."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from jconv._src.backends.native.codegen import machine
from jconv._src.backends.native.codegen.ir import (
    ELEMENTS,
    Operand,
    Pointer,
    Type,
    Value,
    Variable,
    itemsize,
)
from jconv._src.backends.native.codegen.routine import Body
from jconv._src.core.geometry import ceil_div
from jconv._src.core.target import Cpu

LINE_BYTES = 64


@dataclass(frozen=True)
class Simd:
    """The vectors in which a kernel computes."""

    width: int  # In bytes.
    dtype: str
    pack: int = 1  # The summed channels in one lane: bytes or 16-bit pairs, for integers.

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @property
    def lanes(self) -> int:
        return self.width // self.itemsize

    @property
    def type(self) -> Type:
        return Type(ELEMENTS[self.dtype], self.lanes)

    def free_registers(self, cpu: Cpu) -> int:
        """Without an instruction that multiplies and adds integers, a product needs one."""
        return cpu.registers - (self.dtype == "int32" and not cpu.sums_bytes)

    @property
    def has_free_masks(self) -> bool:
        return self.width == 64

    def has_masks(self, dtype: str) -> bool:
        """As AVX-512 has for all elements, AVX2 for wide ones, and NEON for none."""
        return self.width == 64 or (self.width == 32 and itemsize(dtype) >= 4)


class Lanes(NamedTuple):
    """The lanes from `low` up to `high`. Either may lie outside the vector."""

    low: Operand
    high: Operand


class Cells(NamedTuple):
    """A vector starts at cell `first` of a row of `size`. Both fit 31 bits, so masks are cheap."""

    first: Operand
    size: Operand


class Vectors:
    """Reads arrays of any dtype into vectors of the Simd's, and writes them back."""

    def __init__(self, f: Body, simd: Simd) -> None:
        self.f, self.simd, self.lanes = f, simd, simd.lanes

    def constant(self, number: float) -> Value:
        return self.f.literal(self.simd.type, number)

    def sums(self, *shape: int) -> np.ndarray:
        """An array of Variables that start at 0."""
        sums = [Variable(self.constant(0)) for _ in range(prod(shape))]
        return np.array(sums, object).reshape(shape)

    def add_product(self, total: Variable, a: Value, b: Value) -> None:
        total.set(a.apply("fma", b, total.get()))

    def hold(self, *values: Value) -> None:
        """Have all these in registers at once, before any later load."""
        own = machine.current()
        if self.simd.width <= own.vector_bytes:
            operands, kinds = ", ".join(map(str, values)), ",".join("vw"[own.is_arm] * len(values))
            self.f.do(f'call void asm sideeffect "", "{kinds}"({operands})')

    def broadcast(self, pointer: Pointer) -> Value:
        return pointer.load().splat(self.lanes)

    def for_products(self, pointer: Pointer, count: int) -> tuple[list[Value], Value]:
        """The broadcasts of so many neighbours, and the register that holds them."""
        f, is_arm = self.f, machine.current().is_arm
        if count > 1:
            held = pointer.load(count)
        elif is_arm:
            kind = Type(pointer.element, 16 // itemsize(pointer.dtype))
            held = f.value(kind, f"insertelement {kind} poison, {pointer.load()}, i32 0")
        else:
            return [held := self.broadcast(pointer)], held
        if is_arm:  # It multiplies by a lane, unless LLVM sees a load that could fill a register.
            held = f.value(held.type, f'call {held.type} asm "", "=w,0"({held})')
        return [held.shuffle([n] * self.lanes) for n in range(count)], held

    def gather(self, pointer: Pointer, offsets: Pointer) -> Value:
        """Lane by lane, which on many CPUs is quicker than their own instruction."""
        raw = self.f.literal(Type(pointer.element, self.lanes), 0)
        for lane in range(self.lanes):
            cell = pointer[self.f.word(offsets[lane])]
            raw = self.f.value(raw.type, f"insertelement {raw}, {cell}, i32 {lane}")
        return self.widen(raw, pointer.dtype)

    def read(
        self,
        pointer: Pointer,
        part: Lanes | None = None,
        pitch: Operand = 1,
        exists: Operand = None,
    ) -> Value:
        """Lane i comes from `pointer[i * pitch]`. Lanes outside `part` are 0, and touch nothing.

        A false `exists` empties the part. Without a part, `lanes * pitch` elements must be there.
        """
        return self.widen(self._runs(pointer, part, pitch, exists), pointer.dtype)

    def _runs(
        self, pointer: Pointer, part: Lanes | None, pitch: Operand, exists: Operand, run: int = 1
    ) -> Value:
        """The stored values, with `run` neighbours for each lane."""
        f, lanes, fill = self.f, self.lanes, self._fill(pointer.dtype)
        if isinstance(pitch, int) and (part is None or self.simd.has_masks(pointer.dtype)):
            cells = part and Lanes(part.low * pitch, (part.high - 1) * pitch + run)
            mask = cells and self.mask(cells, lanes * pitch)
            raw = pointer.load(
                lanes * pitch, mask if exists is None else f.where(exists, mask, 0), fill
            )
            picks = [lane * pitch + n for lane in range(lanes) for n in range(run)]
            return raw if pitch == run == 1 else raw.shuffle(picks)
        low, high = part or (0, lanes)
        high = high if exists is None else f.where(exists, high, 0)
        result = Variable(f.typed(fill, Type(pointer.element, lanes * run)))

        def one_by_one() -> None:
            slot = f.array(pointer.dtype, lanes * run)
            slot.store(result.get())
            for lane in f.loop(f.maximum(low, 0), f.minimum(high, lanes)):
                (slot + lane * run).store((pointer + lane * pitch).load(run))
            result.set(slot.load(lanes * run))

        if isinstance(pitch, int):
            is_whole = (f.word(low) <= 0) & (f.word(high) >= lanes + (pitch > run))
            f.choose(
                is_whole,
                lambda: result.set(self._runs(pointer, None, pitch, None, run)),
                one_by_one,
            )
        else:
            one_by_one()
        return result.get()

    def _fill(self, dtype: str) -> Operand:
        """The stored value that stands for 0."""
        return 0

    def padding(self) -> Value:
        """The address of some vectors of the source that read as 0."""
        return self.f.zeros()

    def read_cells(self, pointer: Pointer, cells: Cells, pitch: int) -> Value:
        """As `read`, with the lanes that lie in the row."""
        f, count = self.f, self.lanes * pitch
        if not self.simd.has_masks(pointer.dtype):
            bounds = (ceil_div(f.maximum(0, end - cells.first), pitch) for end in (0, cells.size))
            return self.read(pointer, Lanes(*bounds), pitch)
        first, size = (f.word(n).cast("trunc", "i32") for n in cells)
        mask = (f.literal(Type("i32", count), range(count)) + first).is_below(size)
        raw = pointer.load(count, mask, self._fill(pointer.dtype))
        return self.widen(raw.shuffle(range(0, count, pitch)), pointer.dtype)

    def write(
        self, pointer: Pointer, value: Value, count: Operand = None, pitch: Operand = 1
    ) -> None:
        """Write the first `count` lanes, or all."""
        f, lanes = self.f, self.lanes
        raw = self._narrow(value, pointer.dtype)

        def one_by_one() -> None:
            slot = f.array(pointer.dtype, lanes)
            slot.store(raw)
            for lane in f.loop(0, lanes if count is None else f.minimum(count, lanes)):
                pointer[lane * pitch] = slot[lane]

        def masked() -> None:
            pointer.store(raw, self.mask(Lanes(0, count), lanes))

        if not isinstance(pitch, int) or pitch != 1:
            one_by_one()
        elif count is None:
            pointer.store(raw)
        elif self.simd.has_free_masks:
            masked()
        else:  # AVX2's masked store is microcoded on some CPUs.
            partial = masked if self.simd.has_masks(pointer.dtype) else one_by_one
            f.choose(count >= lanes, lambda: pointer.store(raw), partial)

    def mask(self, part: Lanes, lanes: int) -> Value:
        index = self.f.literal(Type("i32", lanes), range(lanes))
        low, high = (self.f.clamp(bound, 0, lanes).cast("trunc", "i32") for bound in part)
        return index < high if part.low == 0 else (index >= low) & (index < high)

    def widen(self, raw: Value, dtype: str) -> Value:
        if dtype in ("int8", "uint8"):
            return raw.cast("sitofp" if dtype == "int8" else "uitofp", self.simd.type.element)
        return widened(raw, dtype, self.simd.type.element)

    def _narrow(self, value: Value, dtype: str) -> Value:
        return narrowed(value, dtype)

    def total(self, value: Value) -> Value:
        """The sum of the lanes, by halves."""
        while (half := value.type.lanes // 2) > 0:
            value = value.shuffle(range(half)) + value.shuffle(range(half, 2 * half))
        return self.f.value(Type(value.type.element), f"extractelement {value}, i32 0")


def widened(raw: Value, dtype: str, element: str) -> Value:
    if dtype == "bfloat16":
        raw = (raw.cast("zext", "i32") << 16).cast("bitcast", "float")
    return raw.cast("fpext", element)


def narrowed(value: Value, dtype: str) -> Value:
    if value.type.element == "i1":
        return value.cast("zext", "i8")
    if itemsize(dtype) < 4:  # No CPU rounds float64 to 16 bits in one step.
        value = value.cast("fptrunc", "float")
    if dtype != "bfloat16":
        return value.cast("fptrunc", ELEMENTS[dtype])
    return (_with_bfloat16_on_top(value) >> 16).cast("trunc", "i16")


def rounded(dtype: str, value: Value) -> Value:
    """To the nearest of a 16-bit dtype's numbers, in the value's own type."""
    if dtype == "bfloat16" and value.type.bits == 32:
        return (_with_bfloat16_on_top(value) & -0x10000).view("float")
    return widened(narrowed(value, dtype), dtype, value.type.element)


def _with_bfloat16_on_top(value: Value) -> Value:
    bits = value.view("i32")
    to_nearest_even = bits + 0x7FFF + ((bits >> 16) & 1)
    return value.f.where(value.equals(value), to_nearest_even, 0x7FC00000)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square block with shuffles that stay within 16 bytes, or move 16 whole."""
    lanes = len(rows)
    near = 128 // rows[0].type.bits
    columns = list(rows)
    # Each round swaps one bit of the row's index with the same bit of the lane's.
    for bit in (1 << n for n in range(lanes.bit_length() - 1)):
        if near == 4 and bit == 1:  # Unpacking takes one instruction, but also swaps bits 0 and 1.
            low = [(i & ~3) + (i >> 1 & 1) + lanes * (i & 1) for i in range(lanes)]
            shift = 2
        else:
            low = [(i & ~bit) + lanes * bool(i & bit) for i in range(lanes)]
            shift = bit
        for i in (i for i in range(lanes) if not i & bit):
            a, b = columns[i], columns[i + bit]
            columns[i], columns[i + bit] = a.shuffle(low, b), a.shuffle([n + shift for n in low], b)
    if near == 4:
        return [columns[i & ~3 | (i & 1) << 1 | i >> 1 & 1] for i in range(lanes)]
    return columns


def woven(streams: Sequence[Value]) -> list[Value]:
    """The vectors that take one lane from each stream in turn."""
    lanes, count = streams[0].type.lanes, len(streams)
    results = []
    for start in range(0, lanes * count, lanes):
        cells = range(start, start + lanes)
        result = streams[0].shuffle([cell // count for cell in cells])
        for n in range(1, count):
            picks = [lanes + c // count if c % count == n else c - start for c in cells]
            result = result.shuffle(picks, streams[n])
        results.append(result)
    return results
