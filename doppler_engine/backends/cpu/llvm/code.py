"""A small DSL for emitting LLVM IR. No fast-math flag is set, so sums keep the order in which they are written.

A `for` over `Code.range` is a loop of the kernel; a `for` over anything else is unrolled.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
I8, I16, I32, I64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
ADDRESS, VOID = ir.PointerType(), ir.VoidType()
LANES = 16  # of a vector, whatever a register holds


def _type(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(on_floats: str | None, on_integers: str | None) -> Callable[["Number", "Operand"], "Number"]:
    def apply(self: "Number", other: "Operand") -> "Number":
        left, right = self.code.alike(self, other)
        name = on_integers if isinstance(self.element, ir.IntType) else on_floats
        return Number(self.code, getattr(self.code.builder, str(name))(left, right))

    return apply


class Number:
    """A scalar or a vector, of any length: LLVM spreads it over as many registers as it takes."""

    def __init__(self, code: "Code", value: Any) -> None:
        self.code, self.value = code, value
        self.lanes: int = getattr(value.type, "count", 1)
        self.element = getattr(value.type, "element", value.type)

    __add__ = _operator("fadd", "add")
    __sub__ = _operator("fsub", "sub")
    __mul__ = _operator("fmul", "mul")
    __truediv__ = _operator("fdiv", None)
    __floordiv__ = _operator(None, "udiv")
    __mod__ = _operator(None, "urem")
    __lshift__ = _operator(None, "shl")
    __rshift__ = _operator(None, "ashr")
    __and__ = _operator(None, "and_")
    __or__ = _operator(None, "or_")
    __xor__ = _operator(None, "xor")

    def __neg__(self) -> "Number":
        builder = self.code.builder
        return Number(self.code, (builder.neg if isinstance(self.element, ir.IntType) else builder.fneg)(self.value))

    def ceil(self) -> "Number":
        name = f"llvm.ceil.v{self.lanes}f32" if self.lanes > 1 else "llvm.ceil.f32"
        return Number(self.code, self.code.call(name, self.value.type, self.value))

    def compare(self, relation: str, other: "Operand") -> "Number":
        """A lane-wise comparison, false where either side is NaN."""
        builder = self.code.builder
        emit = builder.icmp_signed if isinstance(self.element, ir.IntType) else builder.fcmp_ordered
        return Number(self.code, emit(relation, *self.code.alike(self, other)))

    def choose(self, if_true: "Operand", if_false: "Operand") -> "Number":
        return Number(self.code, self.code.builder.select(self.value, *self.code.alike(if_true, if_false)))

    def at_least(self, bound: "Operand") -> "Number":
        return self.compare("<", bound).choose(bound, self)

    def at_most(self, bound: "Operand") -> "Number":
        return self.compare(">", bound).choose(bound, self)

    def cast(self, instruction: str, element: Any) -> "Number":
        return Number(self.code, getattr(self.code.builder, instruction)(self.value, _type(element, self.lanes)))

    def view(self, element: Any) -> "Number":
        """The same bits, as integers of another size."""
        kind = _type(element, self.lanes * self.element.width // element.width)
        return Number(self.code, self.code.builder.bitcast(self.value, kind))

    def pick(self, lanes: Iterable[int], beyond: "Operand") -> "Number":
        """A shuffle. The lanes of `beyond` are numbered after our own."""
        order = list(lanes)
        mask = ir.Constant(ir.VectorType(I32, len(order)), order)
        builder, kind = self.code.builder, ir.VectorType(self.element, self.lanes)  # a scalar cannot be shuffled
        own, other = (builder.bitcast(value, kind) for value in self.code.alike(self, beyond))
        return Number(self.code, builder.shuffle_vector(own, other, mask))

    def parts(self, lanes: int) -> list["Number"]:
        """Splits into vectors of `lanes`, padding the last with zeros."""
        starts = range(0, self.lanes, lanes)
        return [self.pick((min(lane, self.lanes) for lane in range(start, start + lanes)), 0) for start in starts]

    def fold(self, join: Callable[["Number", "Number"], "Number"]) -> "Number":
        """A tree reduction to a scalar. The number of lanes must be a power of two."""
        if self.lanes == 1:
            return Number(self.code, self.code.builder.extract_element(self.value, I32(0)))
        return join(*self.parts(self.lanes // 2)).fold(join)

    def sum(self) -> "Number":
        return self.fold(operator.add)


Operand = Number | float


def fma(a: Number, b: Operand, c: Operand) -> Number:
    operands = a.code.alike(a, b, c)
    kind = operands[0].type
    name = f"llvm.fma.v{kind.count}f32" if isinstance(kind, ir.VectorType) else "llvm.fma.f32"
    return Number(a.code, a.code.call(name, kind, *operands))


class Array:
    def __init__(self, code: "Code", address: Any, element: Any) -> None:
        self.code, self.address, self.element = code, address, element

    def after(self, index: Number | int) -> "Array":
        offset = self.code.integer(index).value
        return Array(self.code, self.code.builder.gep(self.address, [offset], source_etype=self.element), self.element)

    def vector(self, index: Number | int, lanes: int) -> Number:
        address, kind = self.after(index).address, _type(self.element, lanes)
        return Number(self.code, self.code.builder.load(address, typ=kind, align=1))

    def __getitem__(self, index: Number | int) -> Number:
        return self.vector(index, 1)

    def __setitem__(self, index: Number | int, number: Number) -> None:
        self.code.builder.store(number.value, self.after(index).address, align=1)

    def prefetch(self, index: Number | int) -> None:
        """A cache hint, which is harmless past the end of the array."""
        self.code.call("llvm.prefetch.p0", VOID, self.after(index).address, I32(0), I32(3), I32(1))


class Variable:
    def __init__(self, first: Number) -> None:
        self._place, self._lanes = first.code.scratch(first.element, first.lanes), first.lanes
        self.now = first

    @property
    def now(self) -> Number:
        return self._place.vector(0, self._lanes)

    @now.setter
    def now(self, number: Number) -> None:
        self._place[0] = number


class Code:
    """The function `void NAME(arguments, item)`, which does one item of a job. Each argument takes eight bytes."""

    def __init__(self, name: str) -> None:
        self.module = ir.Module(name)
        function = ir.Function(self.module, ir.FunctionType(VOID, [ADDRESS, I64]), name)
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.arguments, self.item = Array(self, function.args[0], I64), Number(self, function.args[1])
        self.layout = ""  # of the arguments so far, for `struct`

    def _argument(self, letter: str) -> Number:
        self.layout += letter
        return self.arguments[len(self.layout) - 1]

    def takes_integers(self, count: int) -> list[Number]:
        return [self._argument("q") for _ in range(count)]

    def takes_float(self) -> Number:
        return self._argument("d").cast("bitcast", F64).cast("fptrunc", F32)

    def takes_arrays(self, *elements: Any) -> list[Array]:
        return [Array(self, self._argument("Q").cast("inttoptr", ADDRESS).value, element) for element in elements]

    def integer(self, number: Number | int) -> Number:
        return number if isinstance(number, Number) else Number(self, I64(number))

    def floats(self, value: float, lanes: int) -> Number:
        return Number(self, ir.Constant(_type(F32, lanes), float(value)))

    def counting(self, lanes: int) -> Number:
        return Number(self, ir.Constant(_type(I32, lanes), list(range(lanes))))

    def scratch(self, element: Any, length: int) -> Array:
        with self.builder.goto_entry_block():
            self.builder.position_at_start(self.builder.block)
            return self._on_stack(self.builder.alloca(ir.ArrayType(element, length)), element)

    def sized_scratch(self, element: Any, length: Number) -> Array:
        """Not for use inside a loop, as it lasts until the kernel returns."""
        return self._on_stack(self.builder.alloca(element, length.value), element)

    def _on_stack(self, place: Any, element: Any) -> Array:
        place.align = 4 * LANES
        place.type = ADDRESS
        return Array(self, place, element)

    def alike(self, *operands: Operand) -> list[Any]:
        """Broadcasts the operands to one type, that of the widest."""
        widest = max((each for each in operands if isinstance(each, Number)), key=lambda number: number.lanes)
        kind, values = widest.value.type, []
        for operand in operands:
            if not isinstance(operand, Number):
                values.append(ir.Constant(kind, operand if isinstance(widest.element, ir.IntType) else float(operand)))
            elif operand.value.type == kind:
                values.append(operand.value)
            else:
                lone = self.builder.insert_element(ir.Constant(kind, None), operand.value, I32(0))
                values.append(self.builder.shuffle_vector(lone, lone, ir.Constant(_type(I32, widest.lanes), None)))
        return values

    def call(self, name: str, result: Any, *values: Any) -> Any:
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [value.type for value in values]), name)
        return self.builder.call(self.module.globals[name], values)

    def when(self, condition: Number) -> AbstractContextManager[Any]:
        return self.builder.if_then(condition.value)  # type: ignore[no-any-return]

    def as_long_as(self, condition: Callable[[], Number]) -> Iterator[None]:
        head, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().value, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(end)

    def range(self, start: Number | int, stop: Number | int, step: Number | int) -> Iterator[Number]:
        index = Variable(self.integer(start))
        for _ in self.as_long_as(lambda: index.now.compare("<", stop)):
            yield index.now
            index.now += step

    def across(self, width: Number) -> Iterator[tuple[Number, int]]:
        """A loop over a row, giving the index and the number of lanes: whole vectors, then the rest one by one."""
        whole = width - width % LANES
        for start, stop, lanes in ((self.integer(0), whole, LANES), (whole, width, 1)):
            for index in self.range(start, stop, lanes):
                yield index, lanes
