"""How an analysis declares its sums, and the matrices in which they are recorded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from protocols.formula.factors import Factor, Quantity
from protocols.formula.operations import is_monotone
from protocols.job.people import Group

Kind = Literal["sums", "hazards", "edges", "by site", "linked", "shown", "format 1"]
"""A variable has a matrix for each kind of number that can cancel against its own kind.

An analysis claims these:

- `sums`: counts and sums, and whatever gives them away, such as a mean or the coefficients of a GLM.
- `hazards`: the estimates of a Cox model or a log-rank test, which are sums of residuals.
- `edges`: the people whose follow-up is cut at the edge of a band, since moving that edge moves their time alone.
- `by site`: sums that are shown for each site.
- `linked`: records that a cohort counts. They may all lie at one site, which has consented to that.

The history derives these:

- `shown`: the very groups that were shown, from which no hidden one may follow.
- `format 1`: the very groups, for a variable whose earlier sets were stored in that way.
"""
KINDS: tuple[Kind, ...] = get_args(Kind)
BUT_HAZARDS = tuple(kind for kind in KINDS if kind != "hazards")


@dataclass(frozen=True)
class Claim:
    """A group of people behind something that a job opens or releases."""

    group: Group
    measured: frozenset[str] = frozenset()
    """The variables that are summed over the group."""
    forms: tuple[str, ...] = ()
    """Names for the different sums of them, such as `bmi`, `bmi²` and `log(bmi)`. A small group gives only a few."""
    kind: Kind = "sums"
    hidden: bool = False
    """The group's numbers are withheld, and must not follow from later ones."""
    partial: bool = False
    """Only the sums of `measured` follow from what is released, and not the group's size."""
    draw: str = ""
    """Tells apart the claims that would get independent noise though they hold the same people."""
    intricate: bool = False
    """The numbers tell more than their sets show, so only approval makes them exact."""
    aimed: bool = False
    """The numbers are the mean and spread of something that `can_be_aimed`."""


def can_be_aimed(quantity: Factor) -> bool:
    """Whether it could give a chosen person a value that nobody else can have, which noise does not hide.

    `ill * ceiling(id / 16)` is 0 or 1 for the first 16 people. So under any weights, the mean square of the first 17
    exceeds their mean only if the last is ill.
    """
    if not (isinstance(quantity, Quantity) and quantity.measured) or len(quantity.variables) < 2:
        return False
    plain = quantity.linear or quantity.interval or (is_monotone(quantity) and not quantity.pieces)
    return quantity.intricate or not plain


def mean_and_spread(quantity: Factor) -> tuple[str, ...]:
    """The forms of its sum and its sum of squares. A flag's are the same."""
    return (quantity.label, f"{quantity.label}²") if isinstance(quantity, Quantity) and quantity.measured else ()


class MatrixKey(NamedTuple):
    variable: str
    kind: Kind
    tier: int = 0
    """Tier 0 has all the sets. Tier j has those that gave one of the variable's forms after the first 2**j."""
    missing: bool = False
    """Whether it is about who lacks a value. Its sets then hold those people too, whom the others leave out."""
