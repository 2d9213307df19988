"""Exact sums of 8-bit products in 32-bit lanes, and their requantization.

A lane holds four bytes; or 16-bit values with their zero points taken out, for CPUs whose 8-bit
instruction saturates or is missing. Weights come ready-made in that form, and signed. Bytes of data
are unsigned for VNNI, and signed for ARM's sdot.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from jconv._src.backends.native.codegen import machine
from jconv._src.backends.native.codegen.ir import ELEMENTS, Operand, Pointer, Value, Variable
from jconv._src.backends.native.codegen.routine import EXTRAS, Body
from jconv._src.backends.native.codegen.vectors import Lanes, Simd, Vectors
from jconv._src.core.requantization import Requantization

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
_PAIR_PRODUCTS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}


class Packing(NamedTuple):
    """How the channels of one lane lie in the source."""

    channels: int = 1  # Fewer than a lane holds, if the source has no more.
    are_adjacent: bool = False

    @property
    def run(self) -> int:
        return self.channels if self.are_adjacent else 1


SINGLE = Packing()


def vectors_for(
    f: Body, simd: Simd, packing: Packing = SINGLE, channel_stride: Operand = 0
) -> Vectors:
    if simd.dtype == "int32":
        return IntegerVectors(f, simd, packing, channel_stride)
    return Vectors(f, simd)


class IntegerVectors(Vectors):
    """Any 8-bit array that it reads is the source. Its zero point is the first extra operand."""

    def __init__(self, f: Body, simd: Simd, packing: Packing, channel_stride: Operand) -> None:
        super().__init__(f, simd)
        self.packing, self.channel_stride = packing, channel_stride
        self.zero_point, unsigned = (f.buffer(EXTRAS, "int32")[n] for n in range(2))
        self.machine = machine.current()
        self.is_signed = self.machine.is_arm and simd.pack == 4
        self.zero_point_bytes = ((unsigned ^ 0x80 * self.is_signed) * 0x01010101).splat(self.lanes)
        self._padding = f.array("int8", 4 * self.lanes)
        self._padding.store(self.zero_point.cast("trunc", "i8").splat(4 * self.lanes))

    def padding(self) -> Value:
        return self._padding.address

    def _fill(self, dtype: str) -> Operand:
        return 0 if dtype == "int32" else self.zero_point.cast("trunc", "i8")

    def read(
        self,
        pointer: Pointer,
        part: Lanes | None = None,
        pitch: Operand = 1,
        exists: Operand = None,
    ) -> Value:
        pack, (channels, are_adjacent) = self.simd.pack, self.packing
        if pointer.dtype == "int32" or pack == 1:
            return super().read(pointer, part, pitch, exists)
        if are_adjacent:  # A channel that is not there repeats the last, and meets a weight of 0.
            picks = [
                lane * channels + min(n, channels - 1)
                for lane in range(self.lanes)
                for n in range(pack)
            ]
            raw = self._runs(pointer, part, pitch, exists, channels).shuffle(picks)
            fields = raw.cast("zext", f"i{32 // pack}").view("i32")
        else:
            planes = [
                self._runs(pointer + n * self.channel_stride, part, pitch, exists)
                for n in range(channels)
            ]
            fields = reduce(
                operator.or_,
                [raw.cast("zext", "i32") << 32 // pack * n for n, raw in enumerate(planes)],
            )
        if (pointer.dtype == "int8") != self.is_signed:
            fields ^= 0x80 * sum(1 << 32 // pack * n for n in range(pack))
        if pack == 4:
            return fields
        return (fields.view("i16") - (self.zero_point_bytes.view("i16") & 0xFF)).view("i32")

    def widen(self, raw: Value, dtype: str) -> Value:
        """One value to a lane. The upper half of its weight is 0, so its own does not count."""
        return (
            raw
            if dtype == "int32"
            else raw.cast("sext" if dtype == "int8" else "zext", "i32") - self.zero_point
        )

    def _narrow(self, value: Value, dtype: str) -> Value:
        return value.cast("trunc", ELEMENTS[dtype])

    def add_product(self, total: Variable, a: Value, b: Value) -> None:
        """`a` is data and `b` weights."""
        f, own, width, are_bytes = self.f, self.machine, self.simd.width, self.simd.pack == 4
        if own.is_arm and are_bytes and own.sums_bytes(width):
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            total.set(f.call(total.type, name, total.get(), b.view("i8"), a.view("i8")))
        elif not own.is_arm and own.sums_bytes(width):
            name = f"llvm.x86.avx512.{'vpdpbusd' if are_bytes else 'vpdpwssd'}.{8 * width}"
            total.set(f.call(total.type, name, total.get(), a, b))
        elif not own.is_arm and width <= own.vector_bytes and not are_bytes:
            name = f"llvm.x86.{_PAIR_PRODUCTS[width]}"
            total.set(total.get() + f.call(total.type, name, a.view("i16"), b.view("i16")))
        else:
            data = self._fields(a, "zext" if are_bytes and not self.is_signed else "sext")
            for first, second in zip(data, self._fields(b, "sext"), strict=True):
                total.set(total.get() + first * second)

    def _fields(self, value: Value, extension: str) -> list[Value]:
        """The first of each lane, the second, and so on. ARM widens them as it multiplies."""
        count = max(2, self.simd.pack)
        order = [lane * count + n for n in range(count) for lane in range(self.lanes)]
        fields = value.view(f"i{32 // count}").shuffle(order)
        runs = (range(n * self.lanes, (n + 1) * self.lanes) for n in range(self.simd.pack))
        return [fields.shuffle(run).cast(extension, "i32") for run in runs]


def requantize(epilogue: Requantization, sums: Value, operands: Sequence[Value]) -> Value:
    """`operands` are the epilogue's, from the bias on."""
    f, (bias, zero_point, low, high, *factors) = sums.f, operands
    scale = _SCALINGS[epilogue.rounding]
    steps = f.clamp(sums, INT32_MIN - f.minimum(bias, 0), INT32_MAX - f.maximum(bias, 0)) + bias
    if epilogue.scales:
        steps = scale(steps, *factors[: epilogue.factors])
    if epilogue.leaks:
        steps = f.where(steps < 0, scale(steps, *factors[-epilogue.factors :]), steps)
    return f.clamp(steps, low, high) + zero_point


def _onnx(steps: Value, factor: Value) -> Value:
    scaled = steps.cast("sitofp", "float") * factor.view("float")
    whole = steps.f.clamp(scaled, INT32_MIN, 2**31 - 128).apply("roundeven").cast("fptosi", "i32")
    return whole  # Short of INT32_MAX by 127, which no 8-bit result can tell.


def _glow(steps: Value, pre_shift: Value, post_shift: Value, multiplier: Value) -> Value:
    return _multiply_and_shift(steps >> steps.f.minimum(pre_shift, 31), multiplier, post_shift)


def _tflite(steps: Value, multiplier: Value, exponent: Value) -> Value:
    f = steps.f
    raised = _saturated(_wide(steps) << _wide(f.clamp(exponent, 0, 31)))
    high = _multiply_and_shift(raised, multiplier, f.typed(31, steps.type))
    magnitude = _multiply_and_shift(
        f.maximum(high, -high), f.typed(1, steps.type), f.maximum(-exponent, 0)
    )
    return f.where(high < 0, -magnitude, magnitude)


def _multiply_and_shift(value: Value, multiplier: Value, shift: Value) -> Value:
    f, product = value.f, _wide(value) * _wide(multiplier)
    halves = product >> _wide(f.clamp(shift - 1, 0, 63))
    return _saturated(f.where(shift > 0, (halves + 1) >> 1, product))


def _wide(value: Value) -> Value:
    return value.cast("sext", "i64")


def _saturated(value: Value) -> Value:
    return value.f.clamp(value, INT32_MIN, INT32_MAX).cast("trunc", "i32")


_SCALINGS: dict[str, Callable[..., Value]] = {"onnx": _onnx, "glow": _glow, "tflite": _tflite}
