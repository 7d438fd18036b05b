"""Vector and bit operations for compiled loops, as generic LLVM code that any little-endian processor can run.

`Lanes` is eight 32-bit integers. It has +, -, << and |, with other lanes or with one integer.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8
MASK_BITS = 64

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_I32, WIDTH)
_OPERATORS = {operator.add: "add", operator.sub: "sub", operator.lshift: "shl", operator.or_: "or_"}


class Lanes(types.Type):  # type: ignore[misc]
    pass


_LANES = Lanes("Lanes")
register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _operation(result: Any, emit: Any, *kinds: Any) -> Any:
    """An intrinsic's signature and code. `emit` gets the builder, arrays as pointers and integers as 64 bits."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def plain(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value).data
            return context.cast(builder, value, kind, types.int64) if isinstance(kind, types.Integer) else value

        value = emit(builder, *map(plain, signature.args, arguments))
        return context.get_dummy_value() if result is types.none else value

    return result(*kinds), generate


def _pointer(builder: Any, data: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), kind.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(order)), order))


def _splat(builder: Any, number: Any, kind: Any = _VECTOR) -> Any:
    single = builder.insert_element(ir.Constant(kind, None), builder.trunc(number, kind.element), _I32(0))
    return _shuffle(builder, single, single, [0] * kind.count)


def _define(symbol: Any, instruction: str) -> None:
    @type_callable(symbol)
    def typing(_: Any) -> Any:
        return lambda left, right: _LANES if left == _LANES else None

    @lower_builtin(symbol, Lanes, Lanes)
    @lower_builtin(symbol, Lanes, types.Integer)
    def lowering(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = arguments
        if signature.args[1] != _LANES:
            right = _splat(builder, context.cast(builder, right, signature.args[1], types.int64))
        return getattr(builder, instruction)(left, right)


for _symbol, _instruction in _OPERATORS.items():
    _define(_symbol, _instruction)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Eight elements from `index` on. Bytes are widened."""

    def emit(builder: Any, data: Any, at: Any) -> Any:
        kind = ir.VectorType(ir.IntType(array.dtype.bitwidth), WIDTH)
        return builder.zext(builder.load(_pointer(builder, data, at, kind), align=1), _VECTOR)

    return _operation(_LANES, emit, array, index)


@intrinsic
def store(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    def emit(builder: Any, data: Any, at: Any, vector: Any) -> None:
        builder.store(vector, _pointer(builder, data, at, _VECTOR), align=1)

    return _operation(types.none, emit, array, index, lanes)


@intrinsic
def counting(_: Any, first: Any) -> Any:
    """`first` and the seven numbers after it."""
    return _operation(_LANES, lambda builder, n: builder.add(_splat(builder, n), _VECTOR(list(range(WIDTH)))), first)


@intrinsic
def fields(_: Any, word: Any, width: Any) -> Any:
    """The lowest eight bit fields of a word, each of up to eight bits."""

    def emit(builder: Any, bits: Any, size: Any) -> Any:
        # Each half of the lanes shifts its own 32 bits, so no lane has to be wider.
        upper = builder.lshr(bits, builder.mul(size, _I64(4)))
        halves = _shuffle(builder, _splat(builder, bits), _splat(builder, upper), [0] * 4 + [WIDTH] * 4)
        shifted = builder.lshr(halves, builder.mul(_splat(builder, size), _VECTOR([0, 1, 2, 3] * 2)))
        return builder.and_(shifted, _splat(builder, builder.sub(builder.shl(_I64(1), size), _I64(1))))

    return _operation(_LANES, emit, word, width)


@intrinsic
def running_sum(_: Any, lanes: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        for distance in (1, 2, 4):
            order = [lane - distance if lane >= distance else WIDTH for lane in range(WIDTH)]
            vector = builder.add(vector, _shuffle(builder, vector, _VECTOR(None), order))
        return vector

    return _operation(_LANES, emit, lanes)


@intrinsic
def last(_: Any, lanes: Any) -> Any:
    """The last lane, in every lane."""
    return _operation(_LANES, lambda builder, vector: _shuffle(builder, vector, vector, [WIDTH - 1] * WIDTH), lanes)


@intrinsic
def pair_products(_: Any, lanes: Any, word: Any) -> Any:
    """For each lane, the dot product of its two signed 16-bit halves with those of a 32-bit `word`."""

    def emit(builder: Any, vector: Any, number: Any) -> Any:
        halves, wide = ir.VectorType(ir.IntType(16), 2 * WIDTH), ir.VectorType(_I32, 2 * WIDTH)
        products = builder.mul(
            *(builder.sext(builder.bitcast(x, halves), wide) for x in (vector, _splat(builder, number)))
        )
        return builder.add(*(_shuffle(builder, products, products, [*range(half, 2 * WIDTH, 2)]) for half in (0, 1)))

    return _operation(_LANES, emit, lanes, word)


@intrinsic
def mask_above(_: Any, array: Any, index: Any, bound: Any) -> Any:
    """A bit for each of 64 floats from `index` on: whether the bits of its magnitude exceed `bound`."""

    def emit(builder: Any, data: Any, at: Any, limit: Any) -> Any:
        kind = ir.VectorType(_I32, MASK_BITS)
        bits = builder.load(_pointer(builder, data, at, kind), align=1)
        magnitudes = builder.and_(bits, kind([0x7FFFFFFF] * MASK_BITS))
        return builder.bitcast(builder.icmp_signed(">", magnitudes, _splat(builder, limit, kind)), _I64)

    return _operation(types.int64, emit, array, index, bound)


@intrinsic
def read_word(_: Any, array: Any, index: Any) -> Any:
    """The eight bytes from `index` on, aligned or not."""

    def emit(builder: Any, data: Any, at: Any) -> Any:
        return builder.load(_pointer(builder, data, at, _I64), align=1)

    return _operation(types.int64, emit, array, index)


@intrinsic
def ones(_: Any, word: Any) -> Any:
    return _operation(types.int64, lambda builder, bits: builder.ctpop(bits), word)


@intrinsic
def lowest_one(_: Any, word: Any) -> Any:
    """The place of the lowest set bit, or 64."""
    return _operation(types.int64, lambda builder, bits: builder.cttz(bits, ir.IntType(1)(0)), word)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for an element to be brought into the second-level cache. Harmless past the array's end."""

    def emit(builder: Any, data: Any, at: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [_pointer(builder, data, at, _I8), _I32(0), _I32(2), _I32(1)])

    return _operation(types.none, emit, array, index)
