"""Finds the sets that are, on any data, the sum of others in the same request. They add nothing, and need no test."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from protocols.disclosure.history.selection import Level, Present, Selection, conjuncts_of
from protocols.formula.factors import Split


def totals_among(selections: Sequence[Selection]) -> set[int]:
    """The places of those that others cut up by every level of one split."""
    whole = list(map(_spelt_out, selections))
    found: dict[tuple[frozenset[Selection], Split], set[int]] = defaultdict(set)
    for conditions in whole:
        for each in conditions:
            if isinstance(each, Level) and len(each.levels) == 1 and (each.split.total or each.split.gapless):
                found[conditions - {each}, each.split].update(each.levels)
    totals = {
        rest for (rest, split), levels in found.items() if len(levels) == len(split.levels) and _present(split) <= rest
    }
    return {at for at, conditions in enumerate(whole) if conditions in totals}


def _spelt_out(selection: Selection) -> frozenset[Selection]:
    """Its conditions, and that whoever has a level of a plain variable has a value of it."""
    conditions = conjuncts_of(selection)
    return conditions.union(
        *(_present(each.split) for each in conditions if isinstance(each, Level) and each.split.total)
    )


def _present(split: Split) -> set[Selection]:
    return {Present(name, True) for name in split.variables}
