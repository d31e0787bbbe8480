"""Sorts one job's claims into the matrices that they would join. It reads no rows, so every site finds the same."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable

from protocols.disclosure.history import selection
from protocols.disclosure.history.catalogue import Catalogue
from protocols.disclosure.history.claims import Claim, Kind, MatrixKey
from protocols.disclosure.history.selection import Present, Selection, Selector, TooIntricate
from protocols.disclosure.history.totals import totals_among
from protocols.formula.factors import Split
from protocols.job.people import Group, variables_of


class ProposedSets:
    def __init__(self, claims: Iterable[Claim], catalogue: Catalogue) -> None:
        self._catalogue, self._selector = catalogue, Selector()
        self._positions: dict[Selection, int] = {}
        self._columns: dict[MatrixKey, dict[int, None]] = defaultdict(dict)
        self._draws: dict[str, set[str]] = defaultdict(set)
        self._sets_for = functools.cache(self._sets_of)
        self._read = functools.cache(self._selector.read)
        # A model makes a claim for each variable over each of its groups.
        self._examine, self._pieces = functools.cache(self._examination), functools.cache(selection.pieces_of)
        self.hidden: dict[str, list[int]] = defaultdict(list)
        self.forms: dict[tuple[str, Kind], dict[str, int]] = defaultdict(dict)
        self.intricate = False
        """Whether the sets may not capture what the conditions give away, so that only approval makes it exact."""
        self.compound = False
        """Whether a condition or a measure could make one chosen person stand out from a group."""
        for claim in claims:
            self._add(claim)
            self._add_pieces(claim)
        self.selections = list(self._positions)
        self.columns = {key: list(positions) for key, positions in sorted(self._columns.items())}
        self.draws = {variable: len(draws) for variable, draws in sorted(self._draws.items())}
        self._totals = functools.cache(lambda positions: totals_among([self.selections[at] for at in positions]))

    def parts(self, key: MatrixKey) -> list[int]:
        """The positions of the matrix's new sets, but for those that are sure to be the total of others."""
        totals = self._totals(positions := tuple(self.columns.get(key, ())))
        return [each for at, each in enumerate(positions) if at not in totals]

    def selectors(self, key: MatrixKey) -> frozenset[str]:
        """The variables whose values chose the matrix's new sets."""
        return selection.selectors_in_any(self.selections[at] for at in self.columns[key])

    def _position(self, people: Selection) -> int:
        return self._positions.setdefault(people, len(self._positions))

    def _enter(self, key: MatrixKey, positions: Iterable[int]) -> None:
        self._columns[key].update(dict.fromkeys(positions))

    def _sets_of(self, people: Selection, variable: str) -> tuple[list[int], list[int]]:
        """The positions of the variable's sets: of the people who have a value, and of all."""
        wholes = [people] if self.intricate else selection.with_operands(people)
        sets: list[Selection] = []
        with contextlib.suppress(TooIntricate):
            sets = [each for whole in wholes for each in selection.sets_for(whole, variable)]
        if not sets:
            self.intricate, sets = True, [people]  # the best that can be recorded, should the request be approved
        present = [selection.all_of(each, Present(variable, True)) for each in sets]
        return list(map(self._position, present)), list(map(self._position, sets))

    def _add(self, claim: Claim) -> None:
        group, kind = claim.group, claim.kind
        people = self._read(group, ignoring_gaps=kind == "hazards")
        valued = claim.measured | selection.selectors_in(people)
        if claim.hidden or (kind == "sums" and not claim.partial):
            # A group is known by what is summed over it, or else by what sets it apart from the others of its table.
            splits = [split for split, _ in group.levels] or [
                each for each in group.population.needs if isinstance(each, Split)
            ]
            for variable in sorted(claim.measured or variables_of(splits) or valued):
                if claim.hidden:
                    self.hidden[variable].append(self._position(people))
                else:
                    self._enter(MatrixKey(variable, "shown"), [self._position(people)])
        if claim.hidden:
            return
        self.intricate |= claim.intricate
        self.compound |= claim.aimed
        self._examine(group)
        for variable in sorted(claim.measured if claim.partial else valued | group.selectors):
            self._draws[variable].add(claim.draw)
            present, everyone = self._sets_for(people, variable)
            self._enter(MatrixKey(variable, kind, missing=True), everyone)
            if variable in valued:
                self._enter_values(claim, variable, present)
            if kind == "sums" and self._catalogue.has(old := MatrixKey(variable, "format 1")):
                self._enter(old, [self._position(people)])

    def _examination(self, group: Group) -> None:
        self.intricate |= selection.is_intricate(group)
        self.compound |= bool(selection.compounded(self._read(group)))

    def _add_pieces(self, claim: Claim) -> None:
        try:
            pieces = [] if claim.hidden else self._pieces(claim.group)
        except TooIntricate:
            self.intricate, pieces = True, []
        for group in pieces:
            choosers = () if claim.partial else selection.selectors_in(self._read(claim.group))
            self._add(dataclasses.replace(claim, group=group, measured=claim.measured.union(choosers), partial=True))

    def _enter_values(self, claim: Claim, variable: str, positions: list[int]) -> None:
        self._enter(MatrixKey(variable, claim.kind), positions)
        if claim.kind == "sums" and self._catalogue.has(linked := MatrixKey(variable, "linked")):
            self._enter(linked, positions)
        if variable in claim.measured:
            for tier in {self._tier(variable, claim.kind, form) for form in claim.forms} - {0}:
                self._enter(MatrixKey(variable, claim.kind, tier), positions)

    def _tier(self, variable: str, kind: Kind, form: str) -> int:
        known = self._catalogue.forms.get((variable, kind), {})
        if (before := known.get(form)) is None:
            new = self.forms[variable, kind]
            before = new.setdefault(form, len(known) + len(new))
        return max(before.bit_length() - 1, 0)
