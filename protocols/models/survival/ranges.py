"""The ranges and precision of a Cox fit's secret sums, and the field that holds them."""

from __future__ import annotations

import math
from typing import NamedTuple

from protocols.arrays import Floats
from protocols.models.survival.likelihood import (
    COORDINATE_BITS,
    LARGEST_LOG_RISK,
    PRECISION,
    SCALE_BITS,
    in_fixed_point,
)
from protocols.mpc.fixed import MASK_ROOM
from protocols.mpc.linear import LEAST_FIELD_BITS
from protocols.mpc.reciprocals import room_for_reciprocals
from protocols.sharing.encoding import Contribution
from protocols.sharing.field import Field, field_with

# Most fits stay within these, and so in a field of 255 bits. The others are told apart by one flag.
ORDINARY_LOG_RISK, ORDINARY_COORDINATE_BITS = 12.0, 10
SERIES_PRECISION = 54
# The bits that are left of the smallest S0 that the ranges allow, and of the smallest 1/S0. Real ones have 16 more.
_SUM_DIGITS, _INVERSE_DIGITS = 40, 38
MIDDLE_BITS = 6  # the fraction bits that Efron's middle denominator has more than S0


class Ranges(NamedTuple):
    """Exponents of two that bound the number of people, r and 1/r, and z."""

    people: int
    risk: int
    coordinate: int
    robust: bool
    """Whether there must be room for squares of r, and of the hazard."""

    @classmethod
    def choose(cls, people_bits: int, *, wide: bool, robust: bool) -> Ranges:
        risk_bits = math.ceil(1.45 * (LARGEST_LOG_RISK if wide else ORDINARY_LOG_RISK))
        return cls(people_bits, risk_bits, COORDINATE_BITS if wide else ORDINARY_COORDINATE_BITS, robust)

    @property
    def wide(self) -> bool:
        return self.coordinate > ORDINARY_COORDINATE_BITS

    @property
    def high(self) -> int:
        """S0 lies between 2**-risk and 2**high, even when one is added to it where there is no event."""
        return self.people + self.risk

    @property
    def hazard(self) -> int:
        """Bounds a slot's jump of the hazard. In ordinary ranges, exp(−η) is within 2**risk whatever the weights."""
        return self.risk + self.people * self.wide + 5

    @property
    def variance(self) -> int:
        """Bounds such a jump's variance."""
        return self.hazard + self.risk

    @property
    def drift(self) -> int:
        """Bounds a jump times a mean of z."""
        return self.hazard + self.coordinate + 1

    @property
    def total(self) -> int:
        """Bounds the score and the information."""
        return self.people + 2 * self.coordinate + 2

    @property
    def inverse_bits(self) -> int:
        """The fraction bits of 1/S0 and of the hazard."""
        return self.high + _INVERSE_DIGITS

    @property
    def square_bits(self) -> int:
        """The fraction bits of 1/S0² and of a jump's variance."""
        return 2 * self.inverse_bits - PRECISION

    @property
    def field(self) -> Field:
        span, square_bits = self.high + self.risk, self.square_bits
        products = [
            3 * SERIES_PRECISION + self.people + 4,  # Efron's series
            square_bits + SERIES_PRECISION + self.variance,  # their products with 1/S0²
            square_bits + _SUM_DIGITS + self.risk + self.drift,  # and those with first moments
            SCALE_BITS + self.inverse_bits + self.drift,  # hazards times a function of time
            self.robust * (3 * _SUM_DIGITS + 4 * self.high + self.total + 16),
        ]
        for_reciprocals = room_for_reciprocals(SERIES_PRECISION, span, span + _SUM_DIGITS + MIDDLE_BITS + 2)
        return field_with(max(for_reciprocals, max(products) + MASK_ROOM, LEAST_FIELD_BITS))

    def encode(self, sums: Floats, power: int = 1) -> Contribution:
        """Sums of r to this power, times up to two coordinates."""
        integer_bits = power * self.high + 2 * self.coordinate
        return in_fixed_point(sums, self.field.bits, integer_bits, _SUM_DIGITS + power * self.risk)
