"""Fixed-point encoding. Each shared vector declares its range and precision, and these choose its field."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from protocols import limits
from protocols.arrays import Array, Floats
from protocols.sharing.blur import Blur
from protocols.sharing.field import STATISTICAL_BITS, Field, field_with, random_bits

_SITE_BITS = limits.SITES.bit_length()
_MASK_BITS = STATISTICAL_BITS + 8  # with room for the sign, and for adding several parties' masks
_FILLED_BELOW = 16  # bits of the noise, below which its digits are uniform


@dataclass(frozen=True)
class Encoding:
    integer_bits: int
    """One site's values lie strictly between ±2**integer_bits."""
    fraction_bits: int = 0
    spare_bits: int = _MASK_BITS
    """Room above the pooled sum, for a statistical mask or a product."""

    @property
    def pooled_bits(self) -> int:
        """The integers of a sum over sites lie strictly between ±2**pooled_bits."""
        return self.integer_bits + self.fraction_bits + _SITE_BITS

    @property
    def field(self) -> Field:
        return field_with(self.pooled_bits + self.spare_bits)


# Capped counts, which are only added, multiplied and tested for zero.
SMALL_COUNTS = Encoding(20, spare_bits=1)
FLAGS = Encoding(1, spare_bits=1)
# Numbers of people, which can also be compared in secret.
COUNTS = Encoding(40)
# Sums of float64 values and of their products, with nothing lost for magnitudes from 1e-27 to 1e28.
REALS = Encoding(220, 240)


@dataclass(frozen=True, repr=False)
class Contribution:
    """An array that a site is about to share, as scaled integers."""

    encoding: Encoding
    integers: Array
    representable: bool = True

    @property
    def in_range(self) -> bool:
        bound = 1 << (self.encoding.integer_bits + self.encoding.fraction_bits)
        return self.representable and bool((abs(self.integers) < bound).all())

    @property
    def elements(self) -> Array:
        return self.encoding.field.array(self.integers)


class _SumsOfFloats(Contribution):
    """Long arrays go from floats to shares with no Python integer made."""

    def __init__(self, encoding: Encoding, parts: Floats) -> None:
        vars(self).update(encoding=encoding, _parts=parts)

    _parts: Floats

    @functools.cached_property
    def integers(self) -> Array:
        integers = np.asarray(to_fixed(self._parts, self.encoding.fraction_bits).sum(axis=0), object)
        integers.flags.writeable = False  # a change would not reach `elements`
        return integers

    @property
    def in_range(self) -> bool:
        return bool((np.abs(self._parts.sum(axis=0)) < 2.0**self.encoding.integer_bits).all())

    @property
    def elements(self) -> Array:
        field, parts = self.encoding.field, self._parts
        each = field.from_floats(parts, self.encoding.fraction_bits)
        return np.asarray((each if len(parts) == 1 else field.running_sums(each, 0))[-1], each.dtype)


def small_counts(values: Any) -> Contribution:
    return Contribution(SMALL_COUNTS, np.atleast_1d(np.asarray(values, np.int64)))


def flags(values: Any) -> Contribution:
    """Bits of which the parties learn only whether any site set them."""
    return Contribution(FLAGS, np.atleast_1d(np.asarray(values, np.bool_)).astype(np.int64))


def counts(values: Any) -> Contribution:
    return Contribution(COUNTS, np.atleast_1d(np.asarray(values, np.int64)).astype(object))


def exact_reals(parts: Floats, encoding: Encoding = REALS) -> Contribution:
    """The sum of `parts` over their first axis. Only for sums that were not rounded, or that nobody comes to see."""
    if not (np.abs(parts) < 2.0**encoding.integer_bits).all():
        return Contribution(encoding, np.zeros(parts.shape[1:], object), representable=False)
    return _SumsOfFloats(encoding, np.array(parts, np.float64) if len(parts) else np.zeros((1, *parts.shape[1:])))


def reals(values: Any, encoding: Encoding = REALS) -> Contribution:
    """Sums that were rounded as floats, under the noise that hides how. See `protocols.sharing.blur`."""
    floats = np.atleast_1d(np.asarray(values, np.float64))
    blur = Blur(floats)
    return blurred(floats, np.abs(floats) * blur.normal(floats.shape), blur, encoding)


def blurred(floats: Floats, noise: Floats, blur: Blur, encoding: Encoding = REALS) -> Contribution:
    """The exact sum of the two, with random digits where those of the noise end."""
    sums = exact_reals(np.stack([floats, noise]), encoding)
    if not sums.representable:
        return sums
    widths = to_fixed(np.abs(noise), encoding.fraction_bits - _FILLED_BELOW)
    bits = int(widths.max(initial=0)).bit_length() + STATISTICAL_BITS
    filling = (random_bits(bits, floats.shape, blur.draw) * widths >> bits) - (widths >> 1)
    return Contribution(encoding, sums.integers + filling)


def to_fixed(values: Floats, fraction_bits: int) -> Array:
    scaled = np.ldexp(values, fraction_bits).ravel().tolist()
    return np.fromiter(map(int, scaled), object, len(scaled)).reshape(values.shape)


def to_floats(integers: Array, fraction_bits: int) -> Floats:
    quotients: Array = np.asarray(integers, dtype=object) / (1 << fraction_bits)
    return np.asarray(quotients, np.float64)
