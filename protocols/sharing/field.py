"""Prime fields over NumPy arrays.

In the fields of `FIELDS`, an *element* is its bytes, on which `kernels` computes. Under any other modulus it is a
Python integer. NumPy can index, reshape and move either form. Everything else goes through the field's methods, and
`integers` gives numbers back.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from protocols.arrays import Array, Floats
from protocols.errors import ProtocolError
from protocols.sharing import residues

if TYPE_CHECKING:
    from protocols.sharing.kernels import Kernels

STATISTICAL_BITS = 40
Shape = tuple[int, ...]
RandomBytes = Callable[[int], bytes]
WeightedTerms = Sequence[tuple[int, Array]]
"""Weights, each with an array of elements."""
_LITTLE: Iterator[Literal["little"]] = itertools.repeat("little")
_COEFFICIENT_BITS = 128
_WORD_BYTES = 8


def read_integers(data: bytes, width: int) -> Array:
    """Python integers of `width` bytes each, with the lowest byte first."""
    chunks = np.frombuffer(data, _bytes_type(width)).tolist()
    return np.fromiter(map(int.from_bytes, chunks, _LITTLE), object, len(chunks))


def write_integers(integers: Array, width: int) -> bytes:
    return b"".join(map(int.to_bytes, integers.ravel().tolist(), itertools.repeat(width), _LITTLE))


def random_bits(bits: int, shape: Shape, draw: RandomBytes = os.urandom) -> Array:
    """Uniform Python integers below 2**bits."""
    width = bits // 8 + 1
    values: Array = read_integers(draw(width * math.prod(shape)), width) >> (8 * width - bits)
    return values.reshape(shape)


@functools.cache
def _bytes_type(width: int) -> np.dtype[np.void]:
    return np.dtype(f"V{width}")


def as_integers(values: Array) -> Array:
    """Elements of any field as integers, which for the narrow field are machine words. Other arrays are kept."""
    if values.dtype.kind != "V":
        return values
    if values.itemsize < _WORD_BYTES:
        return values.view("<u4").astype(np.int64)
    return read_integers(values.tobytes(), values.itemsize).reshape(values.shape)


def _broadcast(arrays: Sequence[Array], last: int | None = None) -> list[Array]:
    """With the same axes, up to the `last`."""
    shape, spread = np.broadcast_shapes(*(each.shape[:last] for each in arrays)), []
    for each in arrays:
        if each.shape[:last] != shape:
            whole = np.empty(shape + (each.shape[last:] if last else ()), each.dtype)
            whole[...], each = each, whole
        spread.append(each)
    return spread


@dataclass(frozen=True)
class Field:
    """Any modulus, on Python integers."""

    modulus: int
    narrow: ClassVar[bool] = False
    """Whether the product of two elements fits a machine word."""
    degree: ClassVar[int] = 1
    """Of the least extension field that is too large to search. `extended_product` multiplies in it."""

    @functools.cached_property
    def bits(self) -> int:
        return self.modulus.bit_length()

    @functools.cached_property
    def width(self) -> int:
        """Bytes for an element: whole 32-bit words, as `kernels` takes them."""
        return (self.bits + 31) // 32 * 4

    def array(self, integers: Any) -> Array:
        """Elements, from any integers."""
        values = np.asarray(integers)
        if values.dtype.kind in "fu" and not isinstance(integers, np.ndarray):
            values = np.array(integers, object)  # NumPy would round or wrap integers just above 2**63
        return self._reduced(values)

    def _reduced(self, integers: Any) -> Array:
        return np.asarray(np.asarray(integers, object) % self.modulus, object)

    def from_floats(self, values: Floats, fraction_bits: int) -> Array:
        """Times 2**fraction_bits, and rounded towards zero. For `FIELDS`, and results below half the modulus."""
        raise NotImplementedError

    def integers(self, elements: Array) -> Array:
        return as_integers(elements)

    def signed(self, integers: Any) -> Any:
        """Each integer as the one nearest zero that stands for the same element."""
        half = self.modulus // 2
        return (integers + half) % self.modulus - half

    def is_zero(self, elements: Array) -> bool:
        """Whether all are."""
        return not elements.any()

    def concatenate(self, parts: Sequence[Array], axis: int = 0) -> Array:
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)

    def combine(self, terms: WeightedTerms, constant: int = 0) -> Array:
        """`constant` plus the weighted sum of the terms, which broadcast."""
        total: Any = constant
        for weight, values in terms:
            weight = self.signed(weight)
            total = total + values if weight == 1 else total - values if weight == -1 else total + values * weight
        return self._reduced(total)

    def multiply(self, left: Array, right: Array) -> Array:
        return self._reduced(left * right)

    def matmul(self, left: Array, right: Array) -> Array:
        return self._reduced(left @ right)

    def extended_product(self, left: Sequence[int], right: Sequence[int]) -> list[int]:
        """Of two elements of the extension field, by their coordinates, which are left unreduced."""
        return [left[0] * right[0]]

    def random_sums(self, lines: Sequence[Array], draw: RandomBytes) -> list[list[int]]:
        """The same random combination of each flat array, with coefficients in the extension field. Left unreduced.

        A line that is shorter than the first counts as padded with zeros.
        """
        coefficients = random_bits(_COEFFICIENT_BITS, lines[0].shape, draw).tolist()
        return [[sum(map(operator.mul, line.tolist(), coefficients))] for line in lines]

    def running_sums(self, elements: Array, axis: int) -> Array:
        return self._reduced(np.cumsum(elements, axis))

    def shifted(self, elements: Array, drop: int) -> Array:
        """Divided by 2**drop as integers, and rounded down."""
        return np.asarray(elements >> drop)

    def random(self, shape: Shape, draw: RandomBytes = os.urandom) -> Array:
        """Terms for `combine`, which stand for uniform elements. They may exceed the modulus."""
        return self.array(random_bits(self.bits + 128, shape, draw))

    def random_below(self, bits: int, shape: Shape, draw: RandomBytes) -> Array:
        """Uniform below 2**bits, which is less than the modulus."""
        return random_bits(bits, shape, draw)

    def to_bytes(self, elements: Array) -> bytes:
        return write_integers(elements, self.width)

    def terms_from_bytes(self, data: bytes, shape: Shape) -> Array:
        """Terms for `combine`, as another member sent them. They may exceed the modulus."""
        if len(data) != self.width * math.prod(shape):
            raise ProtocolError("A member sent shares of the wrong length. Check that all run the same version.")
        return self._read(data).reshape(shape)

    def _read(self, data: bytes) -> Array:
        return read_integers(data, self.width)

    def from_bytes(self, data: bytes, shape: Shape) -> Array:
        """Elements, as another member sent them. Numbers beyond the modulus are reduced."""
        return self._reduced(self.terms_from_bytes(data, shape))


class _CompiledField(Field):
    """The modulus lies just below a power of two. Elements can be read and written without loading the compiler."""

    @functools.cached_property
    def _kernels(self) -> Kernels:
        from protocols.sharing.kernels import Kernels, NarrowKernels

        return (NarrowKernels if self.narrow else Kernels)(self.modulus, self.width)

    def array(self, integers: Any) -> Array:
        if isinstance(integers, np.ndarray):
            if integers.dtype.kind == "V":
                return integers
            if np.can_cast(integers.dtype, np.int64):
                return self._from_words(integers.astype(np.int64, copy=False))
        values = super().array(integers)
        return self._read(write_integers(values, self.width)).reshape(values.shape)

    def _from_words(self, words: Array) -> Array:
        raised = np.zeros(words.shape, _bytes_type(self.width))
        # To flip the sign bit is to add 2**63.
        np.ndarray(words.size, "<i8", raised, 0, (self.width,))[:] = words.ravel() ^ -(1 << 63)
        return self.combine([(1, raised)], -(1 << 63))

    def from_floats(self, values: Floats, fraction_bits: int) -> Array:
        return self._kernels.from_floats(values, fraction_bits)

    def is_zero(self, elements: Array) -> bool:
        return elements.tobytes() == bytes(elements.nbytes)

    def combine(self, terms: WeightedTerms, constant: int = 0) -> Array:
        weights, arrays = zip(*terms, strict=True)
        alike = len({each.shape for each in arrays}) == 1
        return self._kernels.weighted_sum(weights, arrays if alike else _broadcast(arrays), constant)

    def multiply(self, left: Array, right: Array) -> Array:
        if left.dtype != right.dtype:
            raise ValueError("the factors do not fit each other")
        left, right = (left, right) if left.size >= right.size else (right, left)
        if left.shape != right.shape and (right.size != 1 or right.ndim > left.ndim):
            left, right = _broadcast([left, right])
        return self._kernels.inner_products(left.reshape(-1, 1, 1), right.reshape(-1, 1, 1)).reshape(left.shape)

    def matmul(self, left: Array, right: Array) -> Array:
        if left.dtype != right.dtype:
            raise ValueError("the factors do not fit each other")
        if left.ndim < 2 or right.ndim < 2:
            rows, columns = left[None] if left.ndim < 2 else left, right[:, None] if right.ndim < 2 else right
            return self.matmul(rows, columns).squeeze((-2,) * (left.ndim < 2) + (-1,) * (right.ndim < 2))
        (height, inner), width = left.shape[-2:], right.shape[-1]
        by_residues = residues.pays(height, inner, width, self.width)
        if left.shape[:-2] != right.shape[:-2] and (by_residues or min(left.ndim, right.ndim) > 2):
            left, right = _broadcast([left, right], -2)
        stacks = (each.reshape(math.prod(each.shape[:-2]), *each.shape[-2:]) for each in (left, right.swapaxes(-1, -2)))
        products = (self._by_residues if by_residues else self._kernels.inner_products)(*stacks)
        return products.reshape(*(left.shape[:-2] or right.shape[:-2]), height, width)

    def _by_residues(self, left: Array, right: Array) -> Array:
        if left.shape[-1] != right.shape[-1]:
            raise ValueError("the matrices do not fit each other")
        places, terms = self.array([[[1 << 8 * at for at in range(0, self.width, 4)]]]), []
        for start in range(0, left.shape[-1], residues.LONGEST_INNER):
            spans = (each[..., start : start + residues.LONGEST_INNER] for each in (left, right))
            pieces = residues.inner_products(self.modulus, *spans)
            terms.append(
                (1, np.concatenate([self._kernels.inner_products(places, each[None])[0, 0] for each in pieces]))
            )
        return self.combine(terms)

    def random_sums(self, lines: Sequence[Array], draw: RandomBytes) -> list[list[int]]:
        length, size = _COEFFICIENT_BITS // 8, len(lines[0])
        coefficients = np.frombuffer(draw(length * size), _bytes_type(length // self.degree))
        padded: list[Any] = [part for each in lines for part in (each.ravel(), bytes(self.width * (size - len(each))))]
        stacked = self._read(b"".join(padded)).reshape(1, len(lines), size)
        sums = self._kernels.inner_products(stacked, coefficients.reshape(1, size, self.degree).swapaxes(1, 2))
        lists: list[list[int]] = as_integers(sums[0]).tolist()
        return lists

    def running_sums(self, elements: Array, axis: int) -> Array:
        return self._kernels.running_sums(elements, axis)

    def shifted(self, elements: Array, drop: int) -> Array:
        low = min(drop, self.bits)
        return self._kernels.bit_ranges(elements.ravel(), elements.size, self.width, low, self.bits).reshape(
            elements.shape
        )

    def random(self, shape: Shape, draw: RandomBytes = os.urandom) -> Array:
        """Any bytes will do: their remainders are within 2**-120 of uniform."""
        return self._read(draw(self.width * math.prod(shape))).reshape(shape)

    def random_below(self, bits: int, shape: Shape, draw: RandomBytes) -> Array:
        size, stride = math.prod(shape), -(-bits // 8)
        return self._kernels.bit_ranges(draw(size * stride + self.width), size, stride, 0, bits).reshape(shape)

    def to_bytes(self, elements: Array) -> bytes:
        return self.array(elements).tobytes()

    def _read(self, data: bytes) -> Array:
        return np.frombuffer(data, _bytes_type(self.width))

    def from_bytes(self, data: bytes, shape: Shape) -> Array:
        elements, top = self.terms_from_bytes(data, shape), min(self.width, _WORD_BYTES)
        if data and (
            np.ndarray(elements.size, f"<u{top}", data, self.width - top, (self.width,)).max()
            >= self.modulus >> 8 * (self.width - top)
        ):
            return self.array(as_integers(elements))
        return elements


class _NarrowField(_CompiledField):
    """The modulus is 2**31 − 1. The extension field is that of polynomials modulo x⁴ − 4x² + 5."""

    narrow, degree = True, 4

    def _from_words(self, words: Array) -> Array:
        return np.asarray(words % self.modulus).astype("<u4").view(_bytes_type(self.width))

    def extended_product(self, left: Sequence[int], right: Sequence[int]) -> list[int]:
        (a, b, c, d), (e, f, g, h) = left, right
        fifth, sixth = c * h + d * g, d * h
        fourth = b * h + c * g + d * f + 4 * sixth
        third, second = a * h + b * g + c * f + d * e + 4 * fifth, a * g + b * f + c * e + 4 * fourth - 5 * sixth
        return [a * e - 5 * fourth, a * f + b * e - 5 * fifth, second, third]

    def random(self, shape: Shape, draw: RandomBytes = os.urandom) -> Array:
        """Words below twice the modulus. The two others are drawn again."""
        words = np.frombuffer(draw(self.width * math.prod(shape)), "<u4")
        if words.size and words[words.argmax()] >= 2 * self.modulus:
            words, beyond = words.copy(), np.flatnonzero(words >= 2 * self.modulus)
            words[beyond] = self.random(beyond.shape, draw).view("<u4")
        return words.view(_bytes_type(self.width)).reshape(shape)


NARROW: Field = _NarrowField(2**31 - 1)
_WIDE_MODULI = (2**127 - 1, 2**221 - 3, 2**255 - 19, 2**383 - 187, 2**521 - 1, 2**607 - 1, 2**1279 - 1)
FIELDS = (NARROW, *map(_CompiledField, _WIDE_MODULI))


def field_with(bits: int) -> Field:
    """The smallest field whose modulus has at least this many bits."""
    for field in FIELDS:
        if field.bits >= bits:
            return field
    raise ProtocolError(f"No field has {bits} bits. Check that all members run the same version.")
