"""Values, pointers and control flow that write themselves down as LLVM IR.

An operator on a `Value` adds an instruction to its `Function`. The body of a `for` over
`Function.loop` runs once in Python, and becomes a loop in the generated code.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partialmethod
from typing import Any, NamedTuple

import numpy as np

from jconv._src.backends.native.codegen import machine

# Integers are stored without a sign, and bfloat16 as its bits.
ELEMENTS = {
    "bool": "i1",
    "int8": "i8",
    "uint8": "i8",
    "int16": "i16",
    "bfloat16": "i16",
    "int32": "i32",
    "int64": "i64",
    "float16": "half",
    "float32": "float",
    "float64": "double",
}
_REAL_BITS = {"half": 16, "float": 32, "double": 64}
_CHANGE_NOTHING = {("add", "0"), ("sub", "0"), ("mul", "1"), ("udiv", "1")}

Operand = Any  # A Value, or a Python number that takes the type of the Value beside it.


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0 is a scalar.

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_real(self) -> bool:
        return self.element in _REAL_BITS

    @property
    def bits(self) -> int:
        return _REAL_BITS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """As it appears in the name of an intrinsic."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{'f' if self.is_real else 'i'}{self.bits}"

    def of(self, element: str) -> "Type":
        return Type(element, self.lanes)


WORD, ADDRESS, VOID = Type("i64"), Type("ptr"), Type("void")


@cache
def itemsize(dtype: str) -> int:
    return Type(ELEMENTS[dtype]).bits // 8


class Value:
    """A scalar or a vector. Integers are signed."""

    def __init__(self, f: "Function", kind: Type, name: str) -> None:
        self.f, self.type, self.name = f, kind, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A generated value is not known yet. Branch with Function.when.")

    @property
    def is_literal(self) -> bool:
        return not self.name.startswith("%")

    def _combine(self, integer: str, real: str, other: Operand, swap: bool = False) -> "Value":
        a, b = self.f.alike(*((other, self) if swap else (self, other)))
        opcode = real if a.type.is_real else integer
        if (opcode, b.name) in _CHANGE_NOTHING or (opcode, a.name) == ("mul", "0"):
            return a
        if (opcode, b.name) == ("mul", "0"):
            return b
        result = a.type.of("i1") if "cmp" in opcode else a.type
        return self.f.pure(result, f"{opcode} {a}, {b.name}")

    __add__: Any = partialmethod(_combine, "add", "fadd")
    __sub__: Any = partialmethod(_combine, "sub", "fsub")
    __mul__: Any = partialmethod(_combine, "mul", "fmul")
    __truediv__: Any = partialmethod(_combine, "", "fdiv")
    __floordiv__: Any = partialmethod(_combine, "udiv", "")  # Of values that are not negative.
    __mod__: Any = partialmethod(_combine, "urem", "")
    __and__: Any = partialmethod(_combine, "and", "")
    __or__: Any = partialmethod(_combine, "or", "")
    __xor__: Any = partialmethod(_combine, "xor", "")
    __lshift__: Any = partialmethod(_combine, "shl", "")
    __rshift__: Any = partialmethod(_combine, "ashr", "")
    __lt__: Any = partialmethod(_combine, "icmp slt", "fcmp olt")
    __le__: Any = partialmethod(_combine, "icmp sle", "fcmp ole")
    __gt__: Any = partialmethod(_combine, "icmp sgt", "fcmp ogt")
    __ge__: Any = partialmethod(_combine, "icmp sge", "fcmp oge")
    equals: Any = partialmethod(_combine, "icmp eq", "fcmp oeq")
    is_below: Any = partialmethod(_combine, "icmp ult", "")  # And not negative.
    __rsub__: Any = partialmethod(_combine, "sub", "fsub", swap=True)
    __rtruediv__: Any = partialmethod(_combine, "", "fdiv", swap=True)
    __rfloordiv__: Any = partialmethod(_combine, "udiv", "", swap=True)
    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return self * -1

    def cast(self, opcode: str, element: str) -> "Value":
        kind = self.type.of(element)
        return self if kind == self.type else self.f.pure(kind, f"{opcode} {self} to {kind}")

    def view(self, element: str) -> "Value":
        """The same bits, in as many lanes as they fill."""
        kind = Type(element, self.type.lanes * self.type.bits // Type(element).bits)
        return self.f.pure(kind, f"bitcast {self} to {kind}")

    def apply(self, intrinsic: str, *others: Operand) -> "Value":
        """Call an intrinsic whose operands and result have one type."""
        operands = self.f.alike(self, *others)
        kind = operands[0].type
        return self.f.call(kind, f"llvm.{intrinsic}.{kind.suffix}", *operands)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by the other."""
        picks = self.f.literal(Type("i32", len(lanes)), lanes)
        second = self if other is None else other
        kind = Type(self.type.element, len(lanes))
        return self.f.pure(kind, f"shufflevector {self}, {second}, {picks}")

    def splat(self, lanes: int) -> "Value":
        kind = Type(self.type.element, lanes)
        first = self.f.pure(kind, f"insertelement {kind} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def reduce(self, operation: str) -> "Value":
        name = f"llvm.vector.reduce.{operation}.{self.type.suffix}"
        return self.f.call(Type(self.type.element), name, self)


class Pointer:
    """Points to elements of one dtype. `p + n` moves by elements, and `p[n]` is one of them."""

    def __init__(self, address: Value, dtype: str = "int8") -> None:
        self.address, self.dtype, self.f = address, dtype, address.f
        self.element = ELEMENTS[dtype]

    def to(self, dtype: str) -> "Pointer":
        return Pointer(self.address, dtype)

    def as_word(self) -> Value:
        return self.address.cast("ptrtoint", "i64")

    def __add__(self, offset: Operand) -> "Pointer":
        step = f"getelementptr {self.element}, {self.address}, {self.f.word(offset)}"
        return Pointer(self.f.pure(ADDRESS, step), self.dtype)

    def __getitem__(self, index: Operand) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Operand, value: Operand) -> None:
        (self + index).store(self.f.typed(value, Type(self.element)))

    def walk(self, stride: Operand) -> Iterator["Pointer"]:
        """This pointer, then each that follows at this stride.

        LLVM cannot see through the steps. Otherwise it would keep every offset on the stack, and
        move all loads to the front, where their values do not fit the registers.
        """
        pointer = self
        while True:
            hidden = f'call ptr asm sideeffect "", "=r,0"({pointer.address})'
            yield (pointer := Pointer(self.f.value(ADDRESS, hidden), self.dtype))
            pointer += stride

    def follow(self, index: Operand, dtype: str = "int64") -> "Pointer":
        """The pointer that is stored in this word."""
        return self.f.pointer(self.to("int64")[index], dtype)

    def load(self, lanes: int = 0, mask: Value | None = None, fill: Operand = 0) -> Value:
        """Masked lanes are not read, and come out as `fill`."""
        kind = Type(self.element, lanes)
        if mask is None:
            return self.f.value(kind, f"load {kind}, {self.address}, align 1")
        rest = self.f.literal(Type("i32"), 1), mask, self.f.typed(fill, kind)
        return self.f.call(kind, f"llvm.masked.load.{kind.suffix}.p0", self.address, *rest)

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.f.do(f"store {value}, {self.address}, align 1")
        else:
            name = f"llvm.masked.store.{value.type.suffix}.p0"
            self.f.call(VOID, name, value, self.address, self.f.literal(Type("i32"), 1), mask)

    def clear(self, count: Operand) -> None:
        size = self.f.word(count * itemsize(self.dtype))
        zero, volatile = self.f.literal(Type("i8"), 0), self.f.literal(Type("i1"), 0)
        self.f.call(VOID, "llvm.memset.p0.i64", self.address, zero, size, volatile)

    def prefetch(self) -> None:
        """Into the second-level cache. Any address will do."""
        read, second_level, data = (self.f.literal(Type("i32"), n) for n in (0, 2, 1))
        self.f.call(VOID, "llvm.prefetch.p0", self.address, read, second_level, data)

    def claim(self) -> None:
        """Fetch its line for a store, which would otherwise wait for other cores to give it up."""
        write, first_level, data = (self.f.literal(Type("i32"), n) for n in (1, 3, 1))
        self.f.call(VOID, "llvm.prefetch.p0", self.address, write, first_level, data)


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self.f, self.type = first.f, first.type
        self._slot = self.f.allocate(str(self.type))
        self.set(first)

    def get(self) -> Value:
        return self.f.value(self.type, f"load {self.type}, {self._slot}")

    def set(self, value: Operand) -> None:
        self.f.do(f"store {self.f.typed(value, self.type)}, {self._slot}")


class Function:
    """A function of some words, which returns one."""

    def __init__(self, name: str, arity: int) -> None:
        self.name = name
        self.arguments = [Value(self, WORD, f"%a{i}") for i in range(arity)]
        self._stack: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, None] = {}
        self._names = 0
        self._known: dict[str, Value] = {}  # The pure instructions that come before on every path.

    def __str__(self) -> str:
        head = f"define i64 @{self.name}({', '.join(map(str, self.arguments))}) nounwind {{"
        lines = [*self._declarations, head, *self._stack, *self._body, "ret i64 0", "}"]
        return "\n".join(lines)

    def add_argument(self) -> Value:
        self.arguments.append(Value(self, WORD, f"%a{len(self.arguments)}"))
        return self.arguments[-1]

    def _fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def value(self, kind: Type, instruction: str) -> Value:
        name = f"%{self._fresh()}"
        self.do(f"{name} = {instruction}")
        return Value(self, kind, name)

    def pure(self, kind: Type, instruction: str) -> Value:
        """Of an instruction that depends on its operands alone, and so is written only once."""
        if instruction not in self._known:
            self._known[instruction] = self.value(kind, instruction)
        return self._known[instruction]

    @contextmanager
    def _branch(self, label: str, then: str) -> Iterator[None]:
        self.do(f"{label}:")
        before = dict(self._known)
        yield
        self._known = before
        self.do(f"br label %{then}")

    def literal(self, kind: Type, number: Any) -> Value:
        """A number in every lane, or a sequence with one for each."""
        return Value(self, kind, _text(kind, number))

    def typed(self, operand: Operand, kind: Type) -> Value:
        if not isinstance(operand, Value):
            return self.literal(kind, operand)
        return operand.splat(kind.lanes) if kind.lanes > operand.type.lanes else operand

    def word(self, operand: Operand) -> Value:
        if isinstance(operand, Pointer):
            return operand.as_word()
        return self.typed(operand, WORD).cast("zext", "i64")

    def pointer(self, word: Operand, dtype: str = "int8") -> Pointer:
        return Pointer(self.word(word).cast("inttoptr", "ptr"), dtype)

    def alike(self, *operands: Operand) -> list[Value]:
        kinds = [operand.type for operand in operands if isinstance(operand, Value)]
        kind = max(kinds, key=lambda kind: kind.lanes, default=WORD)
        return [self.typed(operand, kind) for operand in operands]

    def where(self, condition: Operand, a: Operand, b: Operand) -> Value:
        a, b = self.alike(a, b)
        return self.pure(a.type, f"select {condition}, {a}, {b}")

    def minimum(self, a: Operand, b: Operand) -> Value:
        """Of reals, `b` if either is a NaN. So too for `maximum`."""
        a, b = self.alike(a, b)
        return self.where(a < b, a, b)

    def maximum(self, a: Operand, b: Operand) -> Value:
        a, b = self.alike(a, b)
        return self.where(a > b, a, b)

    def ceil_div(self, count: Value, unit: Operand) -> Value:
        """For a unit that is mostly 1, which then takes no division."""
        if isinstance(unit, int):
            return (count + (unit - 1)) // unit
        result = self.variable(count)
        with self.when(unit > 1):
            self.do('call void asm sideeffect "", ""()')  # Or LLVM would divide regardless.
            result.set((count + unit - 1) // unit)
        return result.get()

    def clamp(self, value: Operand, low: Operand, high: Operand) -> Value:
        return self.minimum(high, self.maximum(low, value))

    def call(self, result: Type, callee: str | Value, *operands: Value) -> Value:
        """Call a function by name, or at the address in a word."""
        if isinstance(callee, str):
            kinds = ", ".join(str(operand.type) for operand in operands)
            self._declarations[f"declare {result} @{callee}({kinds})"] = None
        target = f"@{callee}" if isinstance(callee, str) else self.pointer(callee).address.name
        instruction = f"call {result} {target}({', '.join(map(str, operands))})"
        if result == VOID:
            self.do(instruction)
            return self.word(0)
        return self.value(result, instruction)

    def invoke(self, callee: str | Value, *operands: Operand) -> Value:
        """Call a function of words and pointers."""
        return self.call(WORD, callee, *map(self.word, operands))

    def allocate(self, kind: str) -> Value:
        name = f"%{self._fresh()}"
        self._stack.append(f"{name} = alloca {kind}, align 64")
        return Value(self, ADDRESS, name)

    def zeros(self) -> Value:
        """The address of some vectors of zeros."""
        self._declarations["@zeros = private constant [256 x i8] zeroinitializer, align 64"] = None
        return Value(self, ADDRESS, "@zeros")

    def array(self, dtype: str, count: int) -> Pointer:
        return Pointer(self.allocate(f"[{count} x {ELEMENTS[dtype]}]"), dtype)

    def words(self, values: Sequence[Operand]) -> Pointer:
        array = self.array("int64", len(values))
        for index, value in enumerate(values):
            array[index] = self.word(value)
        return array

    def variable(self, first: Operand) -> Variable:
        return Variable(first if isinstance(first, Value) else self.word(first))

    def flag(self, first: bool) -> Variable:
        return Variable(self.literal(Type("i1"), first))

    def release_registers(self) -> None:
        """After a hot loop. LLVM then keeps outer values on the stack, and not the loop's own."""
        if not machine.current().is_arm:  # That has enough of them.
            names = ["rax", "rbx", "rcx", "rdx", "rsi", "rdi", *(f"r{n}" for n in range(8, 16))]
            clobbers = ",".join(f"~{{{name}}}" for name in names)
            self.do(f'call void asm sideeffect "", "{clobbers}"()')

    def pause(self) -> None:
        """In a loop that waits, to leave the core to its other thread."""
        if machine.current().is_arm:
            self.call(VOID, "llvm.aarch64.hint", self.literal(Type("i32"), 1))  # It is `yield`.
        else:
            self.call(VOID, "llvm.x86.sse2.pause")

    def leave(self, result: Operand = 0) -> None:
        self.do(f"ret {self.word(result)}\n{self._fresh()}:")

    def choose(self, condition: Operand, yes: Callable[[], Any], no: Callable[[], Any]) -> None:
        labels, after = (self._fresh(), self._fresh()), self._fresh()
        self.do(f"br {self.typed(condition, Type('i1'))}, label %{labels[0]}, label %{labels[1]}")
        for label, write in zip(labels, (yes, no), strict=True):
            with self._branch(label, after):
                write()
        self.do(f"{after}:")

    @contextmanager
    def when(self, condition: Operand, again: str | None = None) -> Iterator[None]:
        body, after = self._fresh(), self._fresh()
        self.do(f"br {self.typed(condition, Type('i1'))}, label %{body}, label %{after}")
        with self._branch(body, again or after):
            yield
        self.do(f"{after}:")

    @contextmanager
    def repeat_while(self, condition: Callable[[], Operand]) -> Iterator[None]:
        head = self._fresh()
        self.do(f"br label %{head}\n{head}:")
        with self.when(condition(), again=head):
            yield

    def loop(
        self,
        start: Operand,
        stop: Operand,
        step: Operand = 1,
        only_while: Callable[[], Value] | None = None,
    ) -> Iterator[Value]:
        index = self.variable(start)

        def goes_on() -> Value:
            return index.get() < stop if only_while is None else (index.get() < stop) & only_while()

        with self.repeat_while(goes_on):
            current = index.get()
            yield current
            index.set(self.value(WORD, f"add nsw {current}, {self.word(step).name}"))

    def loops(
        self, stops: Sequence[Operand], steps: Sequence[Operand] = ()
    ) -> Iterator[list[Value]]:
        """A nest of loops from 0, outermost first."""
        if not stops:
            yield []
            return
        for index in self.loop(0, stops[0], *steps[:1]):
            for inner in self.loops(stops[1:], steps[1:]):
                yield [index, *inner]


def _text(kind: Type, number: Any) -> str:
    if not kind.lanes:
        return _real(kind, number) if kind.is_real else str(int(number))
    scalar = Type(kind.element)
    if isinstance(number, Sequence):
        return f"<{', '.join([f'{kind.element} {_text(scalar, n)}' for n in number])}>"
    return f"splat ({kind.element} {_text(scalar, number)})"


def _real(kind: Type, number: float) -> str:
    """LLVM reads a real as the bits of a double, which must be exact in the real's own type."""
    with np.errstate(over="ignore"):
        rounded = float(np.dtype(f"float{kind.bits}").type(number))
    return f"0x{struct.pack('>d', rounded).hex()}"


def dot(first: Iterable[Operand], second: Iterable[Operand]) -> Operand:
    return sum(a * b for a, b in zip(first, second, strict=True))


def unravel(index: Operand, shape: Sequence[Operand]) -> list[Operand]:
    digits: list[Operand] = []
    for size in shape[:0:-1]:
        index, digits = index // size, [index % size, *digits]
    return [index, *digits]
