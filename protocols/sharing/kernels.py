"""The loops of arithmetic modulo a prime just below a power of two, compiled by `jit` when they are first needed.

An integer is its bytes, the lowest first, which is also how it travels in a message. Weighted sums and inner products
both go by Horner's rule on the machine words, or *digits*, of one factor: from the highest digit down, the total is
shifted by a digit, gets the product of each term with its digit, and is *folded*. To fold is to move what lies above
the modulus's top bit to the bottom, times the gap between the modulus and that power of two. So a long sum is reduced
only a few times, and a short factor costs less than a long one. Factors may exceed the modulus, and results never do.

The kernels check nothing. The methods that call them take every count from the arrays themselves.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from protocols.arrays import Array, Floats
from protocols.sharing.jit import COUNT_LIMIT, LANES, WORD_BITS, Addresses, Memory, Unsigned, address, compiled

_WORD = WORD_BITS // 8
_MOST_TERMS, _MOST_IN_LANES = 1 << 20, 1 << 29
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023


class Kernels:
    """For elements of `width` bytes."""

    def __init__(self, modulus: int, width: int) -> None:
        self._modulus, self._width, self._digit = modulus, width, min(width, _WORD)
        self._type = np.dtype(f"V{width}")
        self._compiled = functools.cache(compiled)
        self._schedule = functools.lru_cache(maxsize=1024)(self._schedule_of)

    def weighted_sum(self, weights: tuple[int, ...], terms: Sequence[Array], constant: int) -> Array:
        """Of arrays of one shape."""
        result = np.empty(shape := terms[0].shape, self._type)
        addresses = [address(each.ravel()) for each in terms if each.shape == shape and each.dtype == self._type]
        if len(addresses) != len(weights) or len(weights) >= _MOST_TERMS:
            raise ValueError("the terms do not fit each other")
        if result.size:
            self._write_sums(result, addresses, weights, constant)
        return result

    def _write_sums(self, result: Array, terms: list[Any], weights: tuple[int, ...], constant: int) -> None:
        schedule, digits, excess, unshift = self._schedule(weights)
        # The total starts from this, and is then shifted once for each digit.
        start = ((constant - excess) * unshift % self._modulus).to_bytes(self._width, "little")
        self._compiled(self._weigh)(address(result), result.size, terms, len(terms), schedule, digits, start)

    def _schedule_of(self, weights: tuple[int, ...]) -> tuple[bytes, int, int, int]:
        """For each digit from the top: how many weights have it, and for each of those its term, sign and digit.

        A term with a negative weight is complemented, which adds a constant `excess`.
        """
        modulus, bits, half = self._modulus, 8 * self._digit, self._modulus // 2
        signed = [(int(each) + half) % modulus - half for each in weights]
        digits, words = max(-(-max(map(abs, signed)).bit_length() // bits), 1), []
        for place in reversed(range(digits)):
            entries = [(at, each < 0, abs(each) >> bits * place & (1 << bits) - 1) for at, each in enumerate(signed)]
            entries.sort(key=lambda entry: not entry[2])
            words += [max(sum(digit > 0 for *_, digit in entries), 1), *(word for each in entries for word in each)]
        excess = sum(-each for each in signed if each < 0) * ((1 << 8 * self._width) - 1)
        return np.array(words, np.uint64).tobytes(), digits, excess, pow(2, -bits * digits, modulus)

    def _weigh(
        self,
        result: Memory,
        size: Unsigned,
        terms: Addresses,
        count: Unsigned,
        schedule: Memory,
        digits: Unsigned,
        start: Memory,
    ) -> None:
        def element(at: Unsigned) -> None:
            def add_digit(place: Unsigned, total: Unsigned) -> Unsigned:
                row = schedule.at(place, count * (3 * _WORD) + _WORD)

                def product(entry: Unsigned) -> Unsigned:
                    words = [row.at(entry * 3 + 1 + each, _WORD) for each in range(3)]
                    term = terms[words[0].read(_WORD)].at(at, self._width).read(self._width)
                    return term.flipped_if(words[1].read(_WORD)) * words[2].read(self._digit)

                return self._shift_and_add(total, row.read(_WORD).known_below(_MOST_TERMS), product)

            first = start.read(self._width).known_below(self._modulus)
            self._write(result.at(at, self._width), digits.repeat(add_digit, first, 2 * self._modulus - 1))

        size.each(element)

    def inner_products(self, left: Array, right: Array) -> Array:
        """Of each row of a matrix with each row of another, for two stacks of matrices. A stack of one is repeated.

        The integers on the right may be shorter than elements, down to a digit.
        """
        (lefts, height, inner), (rights, width, other), length = left.shape, right.shape, right.itemsize
        count = rights if lefts == 1 else lefts
        if inner != other or rights not in (1, count) or left.dtype != self._type or length < self._digit:
            raise ValueError("the matrices do not fit each other")
        if not count * height * width * inner:
            return np.zeros((count, height, width), self._type)
        result, steps = np.empty((count, height, width), self._type), ((lefts > 1) * height, (rights > 1) * width)
        self._write_products(result, left, right, steps)
        return result

    def _write_products(self, result: Array, left: Array, right: Array, steps: tuple[int, int]) -> None:
        arrays = address(result), address(left.ravel()), address(right.ravel())
        self._compiled(self._multiply)(*arrays, *result.shape, left.shape[2], *steps, right.itemsize)

    def _multiply(
        self,
        result: Memory,
        left: Memory,
        right: Memory,
        count: Unsigned,
        height: Unsigned,
        width: Unsigned,
        inner: Unsigned,
        left_step: Unsigned,
        right_step: Unsigned,
        length: Unsigned,
    ) -> None:
        size = self._digit
        digits = length + (size - 1) >> size.bit_length() - 1

        def element(matrix: Unsigned, row: Unsigned, column: Unsigned) -> None:
            factors = left.at(_place(matrix, left_step, row), inner * self._width)
            others = right.at(_place(matrix, right_step, column), (inner * length).known_below(COUNT_LIMIT))

            def add_digit(place: Unsigned, total: Unsigned) -> Unsigned:
                # The highest digit may be short. It is then read with the bytes below it, which are shifted out.
                first = (digits - place - 1) * size
                read_from = first.if_below(length - size, first, length - size)
                own, surplus = others.at(read_from), (first - read_from) * 8

                def product(at: Unsigned) -> Unsigned:
                    return factors.at(at, self._width).read(self._width) * (own.at(at, length).read(size) >> surplus)

                return self._shift_and_add(total, inner, product)

            total = digits.repeat(add_digit, inner.constant(0), 2 * self._modulus - 1)
            self._write(result.at(_place(_place(matrix, height, row), width, column), self._width), total)

        count.each(lambda matrix: height.each(lambda row: width.each(lambda column: element(matrix, row, column))))

    def running_sums(self, elements: Array, axis: int) -> Array:
        """Of elements below the modulus."""
        if elements.dtype != self._type:
            raise ValueError("the elements do not fit the field")
        result, (length, *after) = elements.copy(), elements.shape[axis:]
        if result.size and length > 1:
            step = math.prod(after)
            self._compiled(self._accumulate)(address(result), result.size // (length * step), length * step, step)
        return result

    def _accumulate(self, elements: Memory, count: Unsigned, length: Unsigned, step: Unsigned) -> None:
        def element(line: Unsigned, at: Unsigned) -> None:
            before = elements.at(_place(line, length, at), self._width)
            own = before.at(step, self._width)
            self._write(own, before.read(self._width) + own.read(self._width))

        count.each(lambda line: (length - step).each(lambda at: element(line, at)))

    def bit_ranges(self, data: bytes | Array, size: int, stride: int, low: int, bits: int) -> Array:
        """So many bits, from the `low` one up, of integers that begin every `stride` bytes."""
        result, source = np.empty(size, self._type), address(data)
        if size:
            if min(stride, low) < 0 or len(source) < (size - 1) * stride + self._width or low >= 8 * self._width:
                raise ValueError("the bits lie outside the data")
            mask = ((1 << bits) - 1).to_bytes(self._width, "little")
            self._compiled(self._cut)(address(result), source, size, stride, low, mask)
        return result

    def _cut(self, result: Memory, data: Memory, size: Unsigned, stride: Unsigned, low: Unsigned, mask: Memory) -> None:
        width, ones = self._width, mask.read(self._width)
        size.each(lambda at: result.at(at, width).write(data.at(at, stride).read(width) >> low & ones, width))

    def from_floats(self, values: Floats, fraction_bits: int) -> Array:
        """Times 2**fraction_bits, and rounded towards zero. The results must be smaller than half the modulus."""
        result, floats = np.empty(values.shape, self._type), np.asarray(values, np.float64).ravel()
        if result.size:
            self._compiled(self._scale)(address(result), address(floats), result.size, fraction_bits + _EXPONENT_BIAS)
        return result

    def _scale(self, result: Memory, floats: Memory, size: Unsigned, biased: Unsigned) -> None:
        top, hidden = self._modulus.bit_length(), 1 << _MANTISSA_BITS

        def element(at: Unsigned) -> None:
            word = floats.at(at, _WORD).read(_WORD)
            exponent, raised = word >> _MANTISSA_BITS & 2 * _EXPONENT_BIAS + 1, (word & hidden - 1) + hidden << top
            drop, zero = at.constant(top + _MANTISSA_BITS + 2 * _EXPONENT_BIAS) - biased - exponent, at.constant(0)
            # Zero and the subnormal floats have the exponent 0.
            whole = exponent.if_below(1, zero, drop.if_below(top + _MANTISSA_BITS + 1, raised >> drop, zero))
            whole = whole & (1 << top - 1) - 1
            signed = (word >> WORD_BITS - 1).if_below(1, whole, at.constant(self._modulus) - whole)
            self._write(result.at(at, self._width), signed)

        size.each(element)

    def _shift_and_add(self, total: Unsigned, count: Unsigned, product: Callable[[Unsigned], Unsigned]) -> Unsigned:
        """One step of Horner's rule. The result is below twice the modulus."""
        most = count.most + 2 << 8 * (self._width + self._digit)
        return self._folded(count.repeat(lambda at, sum: sum + product(at), total << 8 * self._digit, most))

    def _fold(self, total: Unsigned) -> Unsigned:
        top = self._modulus.bit_length()
        gap = (1 << top) - self._modulus
        return (total & (1 << top) - 1) + (total >> top if gap == 1 else (total >> top) * gap)

    def _folded(self, total: Unsigned) -> Unsigned:
        while total.most >= 2 * self._modulus:
            total = self._fold(total)
        return total

    def _write(self, place: Memory, total: Unsigned) -> None:
        """For a total below twice the modulus."""
        place.write(total.if_below(self._modulus, total, total - self._modulus), self._width)


class NarrowKernels(Kernels):
    """For elements of half a word. Each product is folded at once, so that a sum fits a word, and goes in lanes."""

    def _write_sums(self, result: Array, terms: list[Any], weights: tuple[int, ...], constant: int) -> None:
        if result.size < LANES:
            return super()._write_sums(result, terms, weights, constant)
        factors, start = self._factors(weights), int(constant % self._modulus)
        return self._compiled(self._weigh_lanes)(address(result), result.size, terms, len(terms), factors, start)

    @functools.cached_property
    def _factors(self) -> Callable[[tuple[int, ...]], bytes]:
        return functools.lru_cache(maxsize=1024)(
            lambda weights: b"".join((int(each) % self._modulus).to_bytes(self._width, "little") for each in weights)
        )

    def _weigh_lanes(
        self, result: Memory, size: Unsigned, terms: Addresses, count: Unsigned, weights: Memory, start: Unsigned
    ) -> None:
        def elements(at: Unsigned) -> None:
            def product(term: Unsigned) -> Unsigned:
                return self._lanes(terms[term], at) * self._repeated(weights, term)

            self._write_lanes(result.at(at, self._width), count, product, start.known_below(self._modulus))

        _in_lanes(size, elements)

    def _write_products(self, result: Array, left: Array, right: Array, steps: tuple[int, int]) -> None:
        (count, _, width), inner = result.shape, left.shape[2]
        if right.dtype != self._type or inner >= _MOST_IN_LANES:
            super()._write_products(result, left, right, steps)
        elif width >= LANES:
            arrays = address(result), address(left.ravel()), address(right.swapaxes(1, 2).ravel())
            self._compiled(self._multiply_lanes)(*arrays, *result.shape, inner, steps[0], (len(right) > 1) * inner)
        elif count >= LANES and left.shape == result.shape == (count, 1, 1):
            others = right if right.size == count else right.repeat(count)
            self._compiled(self._pair_lanes)(address(result), address(left.ravel()), address(others.ravel()), count)
        else:
            super()._write_products(result, left, right, steps)

    def _multiply_lanes(
        self,
        result: Memory,
        left: Memory,
        right: Memory,
        count: Unsigned,
        height: Unsigned,
        width: Unsigned,
        inner: Unsigned,
        left_step: Unsigned,
        right_step: Unsigned,
    ) -> None:
        """Here the lanes lie across the columns of the matrices on the right."""

        def elements(matrix: Unsigned, row: Unsigned, column: Unsigned) -> None:
            factors, line = left.at(_place(matrix, left_step, row), inner * self._width), width * self._width
            others = right.at(_place(matrix, right_step, row.constant(0)), line).at(column, self._width)

            def product(at: Unsigned) -> Unsigned:
                return self._repeated(factors, at) * others.at(at, line).read(self._width, lanes=True)

            place = result.at(_place(_place(matrix, height, row), width, column), self._width)
            self._write_lanes(place, inner, product, inner.constant(0))

        count.each(lambda matrix: height.each(lambda row: _in_lanes(width, lambda at: elements(matrix, row, at))))

    def _pair_lanes(self, result: Memory, left: Memory, right: Memory, size: Unsigned) -> None:
        def elements(at: Unsigned) -> None:
            self._write(result.at(at, self._width), self._folded(self._lanes(left, at) * self._lanes(right, at)))

        _in_lanes(size, elements)

    def _lanes(self, elements: Memory, at: Unsigned) -> Unsigned:
        return elements.at(at, self._width).read(self._width, lanes=True)

    def _repeated(self, elements: Memory, at: Unsigned) -> Unsigned:
        return elements.at(at, self._width).read(self._width).in_lanes()

    def _write_lanes(
        self, place: Memory, count: Unsigned, product: Callable[[Unsigned], Unsigned], start: Unsigned
    ) -> None:
        """`start` plus fewer than `_MOST_IN_LANES` products."""
        total = count.repeat(lambda at, sum: sum + self._fold(product(at)), start.in_lanes(), _MOST_IN_LANES << 34)
        self._write(place, self._folded(total))


def _in_lanes(size: Unsigned, step: Callable[[Unsigned], None]) -> None:
    """Takes a step from the start of each run of `LANES`. There is at least one, and the last may overlap another."""
    last = size - LANES
    (size + (LANES - 1) >> LANES.bit_length() - 1).each(
        lambda run: step((run * LANES).if_below(last, run * LANES, last))
    )


def _place(row: Unsigned, width: Unsigned, column: Unsigned) -> Unsigned:
    return (row * width + column).known_below(COUNT_LIMIT)
