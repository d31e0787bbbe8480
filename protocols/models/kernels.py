"""The loops of a pass over a model's columns, compiled by `jit` when they are first needed.

NumPy would copy a block into one array, and go over it again to centre it and to weight it. These loops read each
column where it lies, and subtract its shift on the way. The products of columns are formed from a few hundred rows at a
time, which stay in a core's nearest cache, and in tiles of three by three columns, whose sums stay in registers.

The kernels check nothing. `ShiftedColumns` takes every count from the arrays themselves.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir

from protocols.arrays import Array, Floats, Integers
from protocols.sharing.jit import Addresses, Memory, Unsigned, address, compiled

_REAL, _WORD, _LANE, _POINTER = ir.DoubleType(), ir.IntType(64), ir.IntType(32), ir.PointerType()
try:
    _FEATURES = binding.get_host_cpu_features()
except RuntimeError:  # LLVM cannot tell on every system
    _FEATURES = binding.FeatureMap()
_REGISTER_LANES = 4 if _FEATURES.get("avx") else 2
_LANES = 4 * _REGISTER_LANES  # so that no addition waits for the last
_TILE, _ROWS_AT_ONCE = 3, 256
_STRIDE = _ROWS_AT_ONCE + 8  # at a power of two, columns would compete for the same lines of the cache
_MOST_TILED = 256  # with more columns, BLAS makes better use of the caches


class ShiftedColumns:
    """Columns of `size` rows, each less its shift. They are never written to."""

    def __init__(self, columns: Iterable[Array], shifts: Floats, size: int) -> None:
        self._size, self._columns = size, [_exactly(each, size) for each in columns]
        self._shifts, self._addresses = _exactly(shifts, len(self._columns)), list(map(address, self._columns))

    def less(self, shifts: Floats) -> ShiftedColumns:
        other = copy.copy(self)
        other._shifts = _exactly(self._shifts + shifts, len(self._shifts))
        return other

    def written_out(self) -> Floats:
        values = np.empty((len(self._shifts), self._size))
        for column, shift, row in zip(self._columns, self._shifts.tolist(), values, strict=True):
            np.subtract(column, shift, out=row)
        return values

    def _run(self, kernel: Callable[..., None], result: Floats, *further: Array) -> Floats:
        own = self._addresses, address(self._shifts), len(self._shifts), self._size
        _compiled(kernel)(address(result), *own, *map(address, further))
        return result

    def combined(self, factors: Floats, *, squared: bool = False) -> Floats:
        """For each row, the sum of its values, or of their squares, times the columns' factors."""
        kernel = _combine_squares if squared else _combine
        return self._run(kernel, np.zeros(self._size), _exactly(factors, len(self._shifts)))

    def sums(self, weights: Array, *, squared: bool = False) -> Floats:
        kernel = _add_up_squares if squared else _add_up
        return self._run(kernel, np.empty(len(self._shifts)), _exactly(weights, self._size))

    def extremes(self) -> Floats:
        """Each column's lowest and highest value."""
        return self._run(_find_extremes, np.empty((len(self._shifts), 2))).T

    def sums_by_cell(self, weights: Array, cells: Integers, count: int) -> Floats:
        cells = _exactly(cells, self._size, np.int64)
        if self._size and cells.view(np.uint64).max() >= count:
            raise ValueError("a cell is out of range")
        result = np.zeros((count, len(self._shifts)))
        return self._run(_add_up_by_cell, result, _exactly(weights, self._size), cells).T

    def products(self, weights: Array) -> Floats:
        """The weighted sums of products of each two columns."""
        count = len(self._shifts)
        if count > _MOST_TILED and (weights >= 0).all():
            rooted = self.written_out()
            rooted *= np.sqrt(weights)
            return np.asarray(rooted @ rooted.T)
        width = count + -count % _TILE
        room = np.zeros((width + _TILE, _STRIDE))
        lower = self._run(_multiply, np.zeros((width, width)), _exactly(weights, self._size), room)[:count, :count]
        return np.where(_lower_triangle(count), lower, lower.T)


_compiled = functools.cache(compiled)


@functools.lru_cache(8)
def _lower_triangle(size: int) -> Array:
    return np.tri(size, dtype=np.bool_)


def _exactly(values: Array, size: int, kind: Any = np.float64) -> Array:
    if (values := np.ascontiguousarray(values, kind)).shape != (size,):
        raise ValueError("the arrays do not fit each other")
    return values


class _ForThisProcessor(ir.FunctionAttributes):  # type: ignore[misc]
    """The baseline of x86-64 has neither wide vectors nor fused products."""

    _known = (f'"target-cpu"="{binding.get_host_cpu_name()}"', f'"target-features"="{_FEATURES.flatten()}"')


class _Code:
    """Emits arithmetic on floats. A value is one number, or a vector with those of several rows."""

    def __init__(self, builder: Any) -> None:
        self.ir, builder.function.attributes = builder, _ForThisProcessor(_ForThisProcessor._known)

    def at(self, start: Any, index: Any, stride: int = 1) -> Any:
        """The address so many strides of floats further on."""
        offset = _WORD(index * stride) if isinstance(index, int) else self.ir.mul(index, _WORD(stride))
        return self.ir.gep(start, [offset], source_etype=_REAL)

    def read(self, start: Any, index: Any, kind: Any = _REAL) -> Any:
        return self.ir.load(self.at(start, index), align=8, typ=kind)

    def write(self, start: Any, index: Any, value: Any) -> None:
        self.ir.store(value, self.at(start, index), align=8)

    def spread(self, number: Any, kind: Any) -> Any:
        if kind == _REAL:
            return number
        first = self.ir.insert_element(kind(None), number, _LANE(0))
        return self.ir.shuffle_vector(first, first, ir.VectorType(_LANE, kind.count)(0))

    def call(self, intrinsic: str, *values: Any) -> Any:
        kind = values[0].type
        name = f"llvm.{intrinsic}.{'' if kind == _REAL else f'v{kind.count}'}f64"
        signature, module = ir.FunctionType(kind, [kind] * len(values)), self.ir.module
        return self.ir.call(module.globals.get(name) or ir.Function(module, signature, name), values)

    def plus_product(self, total: Any, one: Any, other: Any) -> Any:
        return self.call("fmuladd", one, other, total)

    def folded(self, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
        return functools.reduce(
            combine, (self.ir.extract_element(vector, _LANE(at)) for at in range(vector.type.count))
        )

    def loop(self, start: Any, stop: Any, step: int, body: Callable[..., Any], totals: Sequence[Any] = ()) -> list[Any]:
        """`totals = body(index, *totals)` for each index in the range, which may be empty."""
        code, before = self.ir, self.ir.block
        test, inside, after = (code.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        running = [code.phi(each.type) for each in (start, *totals)]
        code.cbranch(code.icmp_unsigned("<", running[0], stop), inside, after)
        code.position_at_end(inside)
        results = body(*running) or ()
        following = code.add(running[0], _WORD(step)), *results
        for phi, first, again in zip(running, (start, *totals), following, strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(again, code.block)
        code.branch(test)
        code.position_at_end(after)
        return running[1:]

    def across(
        self,
        rows: Any,
        body: Callable[..., Any],
        starts: Sequence[float] = (),
        folds: Sequence[Callable[[Any, Any], Any]] = (),
        lanes: int = _LANES,
    ) -> list[Any]:
        """`totals = body(kind, row, *totals)`, on vectors of rows and then on the rest. `folds` join the lanes."""
        kind, whole = ir.VectorType(_REAL, lanes), self.ir.and_(rows, _WORD(-lanes))
        vectors = self.loop(_WORD(0), whole, lanes, functools.partial(body, kind), list(map(kind, starts)))
        totals = list(map(self.folded, vectors, folds))
        return self.loop(whole, rows, 1, functools.partial(body, _REAL), totals)

    def each_column(self, columns: Addresses, shifts: Memory, count: Unsigned, body: Callable[..., Any]) -> None:
        """`body(place, read)`, where `read(kind, row)` gives shifted values."""

        def column(place: Any) -> None:
            start, shift = self.read(columns.value, place, _POINTER), self.read(shifts.value, place)
            spread = {kind: self.spread(shift, kind) for kind in (_REAL, ir.VectorType(_REAL, _LANES))}
            body(place, lambda kind, row: self.ir.fsub(self.read(start, row, kind), spread[kind]))

        self.loop(_WORD(0), count.value, 1, column)


def _combining(squared: bool) -> Callable[..., None]:
    def kernel(
        result: Memory, columns: Addresses, shifts: Memory, count: Unsigned, rows: Unsigned, factors: Memory
    ) -> None:
        def column(place: Any, read: Callable[..., Any]) -> None:
            def add(kind: Any, row: Any) -> None:
                values, before = read(kind, row), code.read(result.value, row, kind)
                values = code.ir.fmul(values, values) if squared else values
                code.write(result.value, row, code.plus_product(before, values, code.spread(factor, kind)))

            factor = code.read(factors.value, place)
            code.across(rows.value, add)

        code = _Code(result.code)
        code.each_column(columns, shifts, count, column)

    return kernel


def _adding_up(squared: bool) -> Callable[..., None]:
    def kernel(
        result: Memory, columns: Addresses, shifts: Memory, count: Unsigned, rows: Unsigned, weights: Memory
    ) -> None:
        def column(place: Any, read: Callable[..., Any]) -> None:
            def add(kind: Any, row: Any, total: Any) -> list[Any]:
                values = read(kind, row)
                values = code.ir.fmul(values, values) if squared else values
                return [code.plus_product(total, values, code.read(weights.value, row, kind))]

            code.write(result.value, place, *code.across(rows.value, add, [0.0], [code.ir.fadd]))

        code = _Code(result.code)
        code.each_column(columns, shifts, count, column)

    return kernel


_combine, _combine_squares = map(_combining, (False, True))
_add_up, _add_up_squares = map(_adding_up, (False, True))


def _find_extremes(result: Memory, columns: Addresses, shifts: Memory, count: Unsigned, rows: Unsigned) -> None:
    def column(place: Any, read: Callable[..., Any]) -> None:
        def widen(kind: Any, row: Any, *ends: Any) -> list[Any]:
            values = read(kind, row)
            return [pick(end, values) for pick, end in zip(picks, ends, strict=True)]

        for at, end in enumerate(code.across(rows.value, widen, [np.inf, -np.inf], picks)):
            code.write(code.at(result.value, place, 2), at, end)

    code = _Code(result.code)
    picks = [functools.partial(code.call, each) for each in ("minimum", "maximum")]
    code.each_column(columns, shifts, count, column)


def _add_up_by_cell(
    result: Memory, columns: Addresses, shifts: Memory, count: Unsigned, rows: Unsigned, weights: Memory, cells: Memory
) -> None:
    def column(place: Any, read: Callable[..., Any]) -> None:
        def add(row: Any) -> None:
            cell = code.ir.mul(code.read(cells.value, row, _WORD), count.value)
            total = code.plus_product(code.read(own, cell), read(_REAL, row), code.read(weights.value, row))
            code.write(own, cell, total)

        own = code.at(result.value, place)
        code.loop(_WORD(0), rows.value, 1, add)

    code = _Code(result.code)
    code.each_column(columns, shifts, count, column)


def _multiply(
    result: Memory, columns: Addresses, shifts: Memory, count: Unsigned, rows: Unsigned, weights: Memory, room: Memory
) -> None:
    """Adds to the tiles of a lower triangle. `room` takes a tile's weighted columns, and then all the plain ones."""
    code = _Code(result.code)
    emit, weighted, plain = code.ir, room.value, code.at(room.value, _TILE, _STRIDE)
    width = emit.mul(emit.udiv(emit.add(count.value, _WORD(_TILE - 1)), _WORD(_TILE)), _WORD(_TILE))
    pairs = list(itertools.product(range(_TILE), repeat=2))

    def read_tile(start: Any, kind: Any, row: Any) -> list[Any]:
        return [code.read(code.at(start, row), at * _STRIDE, kind) for at in range(_TILE)]

    def some_rows(first: Any) -> None:
        def copy(place: Any, read: Callable[..., Any]) -> None:
            own = code.at(plain, place, _STRIDE)
            code.across(size, lambda kind, row: code.write(own, row, read(kind, emit.add(first, row))))

        def line_of_tiles(one: Any) -> None:
            def weigh(kind: Any, row: Any) -> None:
                own = code.read(weights.value, emit.add(first, row), kind)
                for at, values in enumerate(read_tile(code.at(plain, one, _STRIDE), kind, row)):
                    code.write(code.at(weighted, row), at * _STRIDE, emit.fmul(values, own))

            def tile(other: Any) -> None:
                def add(kind: Any, row: Any, *totals: Any) -> list[Any]:
                    factors = itertools.product(read_tile(weighted, kind, row), read_tile(right, kind, row))
                    return [code.plus_product(total, *each) for total, each in zip(totals, factors, strict=True)]

                right = code.at(plain, other, _STRIDE)
                totals = code.across(size, add, [0.0] * len(pairs), [emit.fadd] * len(pairs), _REGISTER_LANES)
                for (down, along), total in zip(pairs, totals, strict=True):
                    line = code.at(result.value, emit.add(emit.mul(emit.add(one, _WORD(down)), width), other))
                    code.write(line, along, emit.fadd(code.read(line, along), total))

            code.across(size, weigh, lanes=_REGISTER_LANES)
            code.loop(_WORD(0), emit.add(one, _WORD(1)), _TILE, tile)

        left, most = emit.sub(rows.value, first), _WORD(_ROWS_AT_ONCE)
        size = emit.select(emit.icmp_unsigned("<", left, most), left, most)
        code.each_column(columns, shifts, count, copy)
        code.loop(_WORD(0), width, _TILE, line_of_tiles)

    code.loop(_WORD(0), rows.value, _ROWS_AT_ONCE, some_rows)
