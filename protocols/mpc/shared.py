"""One party's shares of an array, with the operations that need no communication.

`Shared` holds shares of degree t. Multiplying two gives a `Product`, of degree 2t, which only the engine can turn back
into `Shared`. The shares themselves are private to this package.

To check a product, the engine must work it out a second time, with one factor of each multiplication replaced by its
*tag*: that factor times a secret key. So a `Product` remembers those factors, and how it was made from them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar, overload

import numpy as np

from protocols.arrays import Array, Integers
from protocols.consortium.messages import Vector
from protocols.sharing import shamir
from protocols.sharing.field import Field, Shape, as_integers, field_with

Tags = Callable[["Shared | None"], Array]
"""Gives the shares of a factor's tag. `None` stands for the number 1."""


def _picked(shares: Array, index: Any) -> Array:
    """`shares[index]`. Where `take` will do, it is three times as fast, and leaves the elements in order."""
    whole, last = (index[:-1], index[-1]) if type(index) is tuple and index else ((), index)
    if type(last) is np.ndarray and last.dtype.kind == "i" and last.ndim and all(map(_is_whole_axis, whole)):
        return shares.take(last, len(whole))
    return np.asarray(shares[index], shares.dtype)


def _is_whole_axis(index: Any) -> bool:
    return type(index) is slice and index == slice(None)


@dataclass(frozen=True, repr=False, eq=False)
class _SecretArray:
    """Arithmetic is on the underlying integers. `fraction_bits` only says how to read them once opened."""

    field: Field
    _shares: Array
    fraction_bits: int = 0

    __array_ufunc__ = None  # so that `array + shared` comes here

    def _mapped(self, linear: Callable[[Array], Any]) -> Self:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return self._shares.shape

    @property
    def size(self) -> int:
        return self._shares.size

    def __len__(self) -> int:
        return len(self._shares)

    def __iter__(self) -> Iterator[Self]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        return self._mapped(lambda shares: _picked(shares, index))

    def reshape(self, *shape: int) -> Self:
        return self._mapped(lambda shares: shares.reshape(shape))

    @property
    def T(self) -> Self:
        return self._mapped(np.transpose)

    def rearranged(self, move: Callable[[Integers], Integers]) -> Self:
        """As `move` would arrange an array of this shape, if it only moves, copies or leaves out elements."""
        return self.reshape(self.size)[move(np.arange(self.size).reshape(self.shape))]

    def spread(self, shape: Shape, index: Any) -> Self:
        """An array that holds this one at `index`, and zeros elsewhere."""

        def place(shares: Array) -> Array:
            whole = np.zeros(shape, shares.dtype)
            whole[index] = shares
            return whole

        return self._mapped(place)

    def sum(self, axis: int) -> Self:
        field = self.field

        def total(shares: Array) -> Array:
            if not shares.shape[axis]:
                return np.zeros(np.delete(shares.shape, axis), shares.dtype)
            return np.asarray(field.running_sums(shares, axis).take(-1, axis), shares.dtype)

        return self._mapped(total)

    def cumsum(self, axis: int) -> Self:
        field = self.field
        return self._mapped(lambda shares: field.running_sums(shares, axis))

    def sums_from(self, starts: Integers, axis: int) -> Self:
        """The sum of each run that begins at one of `starts`, as `np.add.reduceat` gives it."""
        field, lasts = self.field, np.maximum(np.append(starts, self.shape[axis])[1:] - 1, starts).astype(np.int64)

        def runs(shares: Array) -> Array:
            totals = field.running_sums(shares, axis)
            ends = [(1, totals.take(lasts, axis)), (-1, totals.take(starts, axis))]
            return field.combine([*ends, (1, shares.take(starts, axis))])

        return self._mapped(runs)

    def _times(self, integers: Any) -> Self:
        field = self.field
        if isinstance(integers, int):
            return self._mapped(lambda shares: field.combine([(integers, shares)]))
        public = field.array(integers)
        return self._mapped(lambda shares: field.multiply(shares, public))

    def _times_matrix(self, integers: Any) -> Self:
        field = self.field
        public = field.array(integers)
        return self._mapped(lambda shares: field.matmul(shares, public))

    def __rmul__(self, integers: Any) -> Self:
        return self._times(integers)

    def __rmatmul__(self, integers: Any) -> Self:
        field = self.field
        public = field.array(integers)
        return self._mapped(lambda shares: field.matmul(public, shares))

    def __neg__(self) -> Self:
        return self._times(-1)

    def with_fraction_bits(self, fraction_bits: int) -> Self:
        """The same numbers on a finer scale. A coarser one needs `Engine.truncate`."""
        finer = fraction_bits - self.fraction_bits
        return self._times(1 << finer).halved(finer) if finer else self

    def halved(self, times: int) -> Self:
        """The numbers divided by 2**times, which only changes how they are read."""
        return replace(self, fraction_bits=self.fraction_bits + times)

    def _require_field_of(self, other: _SecretArray) -> None:
        if other.field != self.field:
            raise TypeError("shares from different fields")


@dataclass(frozen=True, repr=False, eq=False)
class Shared(_SecretArray):
    _source: tuple[Shared, Any] | None = None
    """See `repeated`."""

    @classmethod
    def public(cls, field: Field, integers: Any, fraction_bits: int = 0) -> Shared:
        return cls(field, field.array(integers), fraction_bits)

    @classmethod
    def sum_of(cls, field: Field, messages: Sequence[bytes], shape: Shape, fraction_bits: int = 0) -> Shared:
        """The sum of several members' arrays, from the shares that they sent this party."""
        return cls(field, field.combine([(1, field.terms_from_bytes(each, shape)) for each in messages]), fraction_bits)

    @classmethod
    def from_vector(cls, vector: Vector) -> Shared:
        field = field_with(vector.field)
        return cls(field, field.from_bytes(vector.content, vector.shape), vector.fraction_bits)

    def to_vector(self) -> Vector:
        content = self.field.to_bytes(self._shares)
        return Vector(field=self.field.bits, fraction_bits=self.fraction_bits, shape=self.shape, content=content)

    def repeated(self, index: Any) -> Shared:
        """As `self[index]`, for an index that names elements many times. As a factor, it costs what `self` would."""
        return replace(self[index], _source=(self, index))

    def as_product(self) -> Product:
        """So that it can be reduced or truncated in one hop with products."""
        field, shares = self.field, self._shares
        return Product(field, shares, self.fraction_bits, (), lambda tags: field.multiply(tags(None), shares))

    def _mapped(self, linear: Callable[[Array], Any]) -> Shared:
        return Shared(self.field, linear(self._shares), self.fraction_bits)

    def _combined(self, weight: int, other: Any, other_weight: int) -> Any:
        field = self.field
        if isinstance(other, Product):
            return NotImplemented
        if isinstance(other, int):
            shares = field.combine([(weight, self._shares)], other * other_weight)
        else:
            other = other if isinstance(other, Shared) else Shared.public(field, other)
            self._require_field_of(other)
            shares = field.combine([(weight, self._shares), (other_weight, other._shares)])
        return Shared(field, shares, self.fraction_bits)

    @overload
    def __add__(self, other: Product) -> Product: ...
    @overload
    def __add__(self, other: Shared | Array | int) -> Shared: ...
    def __add__(self, other: Any) -> Any:
        return self._combined(1, other, 1)

    @overload
    def __sub__(self, other: Product) -> Product: ...
    @overload
    def __sub__(self, other: Shared | Array | int) -> Shared: ...
    def __sub__(self, other: Any) -> Any:
        return self._combined(1, other, -1)

    def __radd__(self, other: Array | int) -> Shared:
        return self + other

    def __rsub__(self, other: Array | int) -> Shared:
        difference: Shared = self._combined(-1, other, 1)
        return difference

    @overload
    def __mul__(self, other: Shared) -> Product: ...
    @overload
    def __mul__(self, other: Array | int) -> Shared: ...
    def __mul__(self, other: Any) -> Any:
        return self._product(self.field.multiply, other) if isinstance(other, _SecretArray) else self._times(other)

    @overload
    def __matmul__(self, other: Shared) -> Product: ...
    @overload
    def __matmul__(self, other: Array) -> Shared: ...
    def __matmul__(self, other: Any) -> Any:
        return self._product(self.field.matmul, other) if isinstance(other, _SecretArray) else self._times_matrix(other)

    def _product(self, times: Callable[[Array, Array], Array], other: _SecretArray) -> Product:
        if not isinstance(other, Shared):
            raise TypeError("a product must be reduced before it is multiplied")
        self._require_field_of(other)
        left, right = self._shares, other._shares
        # Each element of a tag costs a message, so the smaller factor gets it.
        own, others = (each._source or (each, ...) for each in (self, other))
        on_the_left = own[0].size <= others[0].size
        factor, index = own if on_the_left else others

        @functools.lru_cache(maxsize=1)  # one hop may use a product several times
        def with_tags(tags: Tags) -> Array:
            tag = _picked(tags(factor), index)
            return times(tag, right) if on_the_left else times(left, tag)

        return Product(self.field, times(left, right), self.fraction_bits + other.fraction_bits, (factor,), with_tags)


@dataclass(frozen=True, repr=False, eq=False)
class Product(_SecretArray):
    """Products of shares, or sums of them. However long a sum is, reducing it costs what its smaller factors do."""

    _factors: tuple[Shared, ...] = ()
    _with_tags: Callable[[Tags], Array] = NotImplemented

    def _mapped(self, linear: Callable[[Array], Any]) -> Product:
        inner = self._with_tags
        shares = linear(self._shares)
        return Product(self.field, shares, self.fraction_bits, self._factors, lambda tags: linear(inner(tags)))

    def _as_product(self, other: Any) -> Product:
        if isinstance(other, Product):
            return other
        return (other if isinstance(other, Shared) else Shared.public(self.field, other)).as_product()

    def _joined(self, others: Sequence[Any], linear: Callable[[list[Array]], Array]) -> Product:
        parts = [self, *map(self._as_product, others)]
        for part in parts:
            self._require_field_of(part)
        factors = tuple(dict.fromkeys(factor for part in parts for factor in part._factors))
        inner = [part._with_tags for part in parts]

        def with_tags(tags: Tags) -> Array:
            return linear([each(tags) for each in inner])

        return Product(self.field, linear([part._shares for part in parts]), self.fraction_bits, factors, with_tags)

    def _combined(self, weight: int, other: Any, other_weight: int) -> Product:
        field = self.field
        return self._joined([other], lambda both: field.combine([(weight, both[0]), (other_weight, both[1])]))

    def __add__(self, other: Product | Shared | Array | int) -> Product:
        return self._combined(1, other, 1)

    __radd__ = __add__

    def __sub__(self, other: Product | Shared | Array | int) -> Product:
        return self._combined(1, other, -1)

    def __rsub__(self, other: Shared | Array | int) -> Product:
        return self._combined(-1, other, 1)

    def __mul__(self, integers: Array | int) -> Product:
        if isinstance(integers, _SecretArray):
            raise TypeError("a product must be reduced before it is multiplied")
        return self._times(integers)


Secret = TypeVar("Secret", Shared, Product)


def concatenate(parts: Sequence[Secret], axis: int = 0) -> Secret:
    first, field = parts[0], parts[0].field
    if isinstance(first, Product):
        return first._joined(parts[1:], lambda arrays: field.concatenate(arrays, axis))
    if any(type(part) is not Shared or part.field != field for part in parts):
        raise TypeError("shares of different kinds")
    return Shared(field, field.concatenate([part._shares for part in parts], axis), first.fraction_bits)


def stack(parts: Sequence[Secret]) -> Secret:
    return concatenate([part[None] for part in parts])


def side_by_side(matrices: Shared) -> Shared:
    """A stack of matrices as one wide matrix, so that one inner product covers them all."""
    return matrices._mapped(lambda shares: np.hstack(list(shares)))


def flatten(parts: Sequence[Secret]) -> Secret:
    """Several arrays as one, so that they share a round. `unflatten` takes them apart."""
    return concatenate([part.reshape(part.size) for part in parts])


_Flat = TypeVar("_Flat", Shared, Array)


def unflatten(flat: _Flat, like: Sequence[Shared | Product]) -> list[_Flat]:
    pieces, start = [], 0
    for part in like:
        piece = flat[start : (start := start + part.size)]
        pieces.append(piece.reshape(*part.shape) if isinstance(piece, Shared) else piece.reshape(part.shape))
    return pieces


def rebuild(parts: Sequence[Shared], threshold: int, names: Sequence[str] = ()) -> Array:
    """Signed integers, from every party's shares of them. Every spare share is checked."""
    # On Python integers, so that an analyst does not load the compiler.
    field, shares = Field(parts[0].field.modulus), [as_integers(part._shares) for part in parts]
    elements = shamir.recombine(field, [each.astype(object) for each in shares], threshold, names)
    return np.asarray(field.signed(elements), shares[0].dtype)
