"""What follows for a job from the matrices that have failed: which numbers get noise, and which sets are recorded."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from protocols.disclosure.history.claims import Kind, MatrixKey
from protocols.job.noise import Approximate

EVERYTHING: tuple[Approximate, ...] = ("counts", "estimates")


@dataclasses.dataclass(frozen=True)
class Consequences:
    selectors: Mapping[MatrixKey, Collection[str]]
    """For each matrix with new sets, the other variables that chose them."""
    only_counts: Collection[Kind]
    """The kinds of matrix whose failure leaves the estimates exact."""
    affected: tuple[Approximate, ...] = ()
    failed: frozenset[MatrixKey] = frozenset()

    def _affected_by(self, kinds: Iterable[Kind]) -> tuple[Approximate, ...]:
        spoilt = (EVERYTHING[:1] if kind in self.only_counts else EVERYTHING for kind in kinds)
        return max([self.affected, *spoilt], key=len)

    def after(self, failed: Collection[MatrixKey] = (), conflicts: Iterable[Kind] = ()) -> Consequences:
        """Once these matrices have failed too, and these checks that have no matrix."""
        affected = self._affected_by([*conflicts, *(key.kind for key in failed)])
        return dataclasses.replace(self, affected=affected, failed=self.failed.union(failed))

    def _is_exact(self, key: MatrixKey) -> bool:
        return "estimates" not in self.affected and key.kind not in self.only_counts

    def entering(self) -> set[MatrixKey]:
        """The matrices that gain this job's sets.

        One that passes does so even where its numbers get noise. Otherwise an analyst could grow an excluded group, a
        person at a time, until the answer turns exact. But not if a variable that failed chose its sets: a later
        verdict on them would tell that variable's value.
        """
        exposed = {key.variable for key in self.failed}
        chosen = self.selectors.items()
        return {key for key, names in chosen if self._is_exact(key) or exposed.isdisjoint(names)} - self.failed

    def at_stake(self) -> set[MatrixKey]:
        """The matrices whose failure would change anything. The others need no test, unless more have failed."""
        entering = self.entering()
        choosing = set().union(*(self.selectors[key] for key in entering if not self._is_exact(key)))
        return entering | {
            key
            for key in self.selectors.keys() - self.failed
            if key.variable in choosing or self._affected_by([key.kind]) != self.affected
        }
