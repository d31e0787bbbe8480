"""Observed against predicted risk, in about ten bins of the prediction.

The edges are the deciles that the fit's deviance and mean outcome imply, rounded up to a fixed grid. True deciles would
turn on one person, whatever the noise. Bins are then merged until each has a safe group of either outcome, which counts
as hiding a value. Who is in a bin is known only after the fit, so the bins have a record of their own in the history.
If that fails, only their numbers have noise.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from protocols.analyses.glm.concordance import RiskSteps, outcome_classes
from protocols.analyses.glm.result import CalibrationBin
from protocols.arrays import Floats, Integers
from protocols.consortium.codebook import Category
from protocols.disclosure.concentration import Concentration, not_one
from protocols.disclosure.groups import decide, group_sizes, small
from protocols.disclosure.history.check import History
from protocols.disclosure.history.claims import Claim
from protocols.errors import InvalidRequest
from protocols.formula.factors import Split
from protocols.formula.variables import possible_values
from protocols.job.analysis import Part, Release, Released, Shares, site_step
from protocols.job.party import Party
from protocols.job.people import Group, variables_of
from protocols.job.site import Site
from protocols.models.glm.estimation import GlmEstimation
from protocols.models.inference import Wald
from protocols.rows import Block
from protocols.sharing.encoding import REALS, counts, reals, to_floats

VERDICT = "verdict: bins of risk"
OPENINGS = {VERDICT: "Which runs of bins of the predicted risk have a small class."}
_FEW_VALUES = 12  # of a covariate whose sets are recorded
_TAIL = np.array([1, 2, 3, 5, 7, 10, 15, 20, 25, 30, 40, 50, 60]) / 1000
_GRID = np.concatenate([_TAIL, np.arange(3, 38) / 40, 1 - _TAIL[::-1]]).round(3)
_KEPT_BITS = 24  # of each coefficient's part in the predictor, so that a repeat has the same bins


def _implied_deciles(mean: float, deviance: float) -> Floats:
    """Of well calibrated risks with normal log odds, which have this mean, and this deviance for each person."""
    normal = np.array([statistics.NormalDist().inv_cdf(each / 100) for each in range(1, 100)])
    spreads, low = np.arange(1, 120)[:, None] ** 2 / 2000, np.full((119, 1), -32.0)
    for step in 32 / 2.0 ** np.arange(18):
        risks = 1 / (1 + np.exp(-low - step - spreads * normal))
        low += step * (risks.mean(1, keepdims=True) < mean)
    etas = low + spreads * normal
    risks = 1 / (1 + np.exp(-etas))
    deviances = 2 * (np.logaddexp(0, etas) - risks * etas).mean(1)  # these fall as the spread grows
    return np.array([np.interp(-deviance, -deviances, each) for each in risks[:, 9::10].T])


def _risks(steps: RiskSteps, block: Block) -> Floats:
    return steps.trial.family.link.inverse(steps.etas(block))[0]


def _bins(steps: RiskSteps, edges: Floats, block: Block) -> Integers:
    """Also of the rows that lack a value, which the model's population leaves out."""
    return np.asarray(edges.searchsorted(_risks(steps, block)), np.int64)


def _bins_at_both(bins: Split, name: str, first: float, second: float, block: Block) -> Integers:
    before, after = (bins.codes(block.with_value(name, each)) for each in (first, second))
    return np.asarray(before * len(bins.levels) + after, np.int8)


def _moved(bins: Split, name: str, first: float, *others: float) -> Iterator[tuple[Split, Integers]]:
    """Those who would cross each edge, in each direction, if a variable went from its first value to another."""
    pairs = np.arange(len(bins.levels) ** 2)
    before, after = np.divmod(pairs, len(bins.levels))
    for value in others:
        codes = functools.partial(_bins_at_both, bins, name, first, value)
        moves = Split(f"{bins.label} as {name} becomes {value}", bins.variables - {name}, tuple(map(str, pairs)), codes)
        for edge, (low, high) in itertools.product(range(1, len(bins.levels)), [(before, after), (after, before)]):
            yield moves, pairs[(low < edge) & (edge <= high)]


def _tally(steps: RiskSteps, edges: Floats, classes: Split, block: Block) -> Floats:
    risks, events = _risks(steps, block), classes.codes(block)
    bins = edges.searchsorted(risks)
    return np.array([np.bincount(bins, each, len(edges) + 1) for each in (1 - events, events, risks, risks * risks)])


class Calibration(Part):
    def __init__(self, estimation: GlmEstimation) -> None:
        super().__init__(estimation.model.plan)
        if self.plan.codebook.several_rows:
            raise InvalidRequest("`calibration` needs one row for a person. Use a data set that has one.")
        self._estimation, self._classes = estimation, outcome_classes(estimation, "calibration")
        self._history = History(self.plan, self.claims, adds_noise=True, further="calibration")
        self._concentration, self._steps = Concentration(self.plan), RiskSteps()

    def claims(self, solution: Floats, edges: Floats, noisy: bool) -> Iterator[Claim]:
        """The events are sums of the outcome over the bins. The sizes and risks are further sums of the covariates."""
        model, fit = self._estimation.model, hashlib.sha256(solution.tobytes() + edges.tobytes()).hexdigest()[:16]
        inputs, names = variables_of([*model.formula.factors, *model.formula.offsets]), map(str, [*edges, 1])
        bins = Split(f"risk by {fit}", inputs, tuple(names), functools.partial(_bins, self._steps, edges))
        everyone, terms = Group(model.population), " + ".join(term.label for term in model.formula.terms)
        cells = [everyone.having(bins, [level]) for level in range(len(bins.levels))]
        yield from (Claim(cell, self._classes.variables, partial=True) for cell in cells)
        variables = {name: self.plan.codebook.lookup(name) for name in sorted(inputs)}
        possible = {name: possible_values(variable) for name, variable in variables.items()}
        few = {name: own[1:] for name, own in possible.items() if own is not None and len(own[1:]) <= _FEW_VALUES}
        # With two measurements an edge is a line, and a count on one side of it but for one person would place them.
        fine = [variables[name] for name in variables.keys() - few.keys()]
        too_many = len(fine) > 1 or any(isinstance(each, Category) for each in fine)
        intricate = noisy or model.has_a_dial or too_many
        yield Claim(everyone, inputs, (f"bins of {terms}",), partial=True, intricate=intricate)

        # A count is also a sum of each variable of `where`, and of a category over those whom it moves past an edge.
        counted = [(cell, everyone.selectors - inputs) for cell in cells]
        for name, values in few.items():
            counted += [(everyone.having(*each), frozenset([name])) for each in _moved(bins, name, *values)]
        for (group, summed), level in itertools.product(counted, (0, 1)):
            yield Claim(group.having(self._classes, [level]), summed, partial=True)

    # At a site

    @site_step
    def count_runs(self, site: Site, solution: Floats, edges: Floats) -> Shares:
        self._steps.trial, members = self._estimation.fitted(solution).without_noise(), self._estimation.model.members
        tables = members.rows.map(functools.partial(_tally, self._steps, edges, self._classes), members.mask)
        # For each bin: those without the outcome and with it, their risks, and the squares of those.
        self._edges, self._table = edges, np.asarray(sum(tables, np.zeros((4, len(edges) + 1))))
        before = np.pad(self._table[:2].cumsum(1), ((0, 0), (1, 0)))
        starts, ends = np.triu_indices(len(edges) + 2, 1)
        return {"sizes": group_sizes(site.policy, (before[:, ends] - before[:, starts]).astype(np.int64))}

    @site_step
    def add_up(self, site: Site, edges: Floats) -> Shares:
        table = np.add.reduceat(self._table, np.append(0, self._edges.searchsorted(edges) + 1), axis=1)
        ends = np.concatenate([[0], edges, [1]])
        classes, (risks, squares) = table[:2], table[2:]
        guard = self._concentration.declare(risks, np.inf, lambda: squares, not_one(site.policy))
        if site.noise:
            # As if people had come or gone, anywhere in the bin.
            extra = site.noise.counts("bins", classes.shape)
            spread = np.diff(ends) / 2 * site.noise.reals("risks", risks.shape)
            middles = np.where(classes.any(axis=0), risks / np.maximum(classes.sum(0), 1), (ends[1:] + ends[:-1]) / 2)
            classes, risks = classes + extra, risks + extra.sum(0) * middles + spread
        return {"classes": counts(classes), "risks": reals(risks), **guard}

    # At the parties

    async def release(self, party: Party) -> Release:
        """Last of all, since it changes the job's record and noise."""
        estimation, before, repeated = self._estimation, party.approximation, party.repeated
        if estimation.model.screened.fractional:
            raise InvalidRequest("`calibration` is for an outcome of 0 or 1, and this has other values. Leave it out.")
        exponents = np.frexp(estimation.basis.reach_of_z)[1] + _KEPT_BITS
        solution = np.ldexp(np.rint(np.ldexp(estimation.solution, exponents)), -exponents) + 0.0
        candidates = await self._candidates(party)
        edges = await self._merged(party, solution, candidates)
        party.start_afresh()
        own = await self._history.record(party, solution=solution, edges=edges, noisy=bool(before.affected))
        affected = before.affected or own.affected[:1]
        party.approximation = own._replace(affected=affected, variance=max(own.variance, before.variance))
        party.repeated &= repeated
        pooled = await party.sum(self.add_up, edges=edges)
        if await self._concentration.find_in(party, pooled, np.full(len(edges) + 1, not_one(party.policy))):
            return Release(suppressed=True)
        return Release(
            {"bins": pooled["classes"], "risks": pooled["risks"]}, {"edges": edges}, len(edges) < len(candidates)
        )

    async def _candidates(self, party: Party) -> Floats:
        basis = self._estimation.basis
        deciles = _implied_deciles(basis.means[0], self._estimation.deviance / basis.total_weight)
        places = np.unique(_GRID.searchsorted(await party.agree(deciles, 1e-3)))
        return np.asarray(_GRID[places[places < len(_GRID)]])

    async def _merged(self, party: Party, solution: Floats, edges: Floats) -> Floats:
        sizes = (await party.sum(self.count_runs, solution=solution, edges=edges))["sizes"]
        (unsafe,) = await decide(party, VERDICT, small(party.policy, sizes))
        last = len(edges) + 1
        safe = dict(zip(itertools.combinations(range(last + 1), 2), ~(unsafe[0] | unsafe[1]), strict=True))
        cuts = [0]
        for end in range(1, last):
            cuts += [end] * bool(safe[cuts[-1], end] and safe[end, last])
        return np.asarray(edges[np.array(cuts[1:], np.int64) - 1])


def read_calibration(released: Released, edges: Sequence[float] | None, wald: Wald) -> list[CalibrationBin] | None:
    if edges is None:
        return None
    risks, rows = to_floats(released.integers["risks"], REALS.fraction_bits), []
    for (low, high), classes, risk in zip(
        itertools.pairwise([0, *edges, 1]), released.integers["bins"].T.tolist(), risks, strict=True
    ):
        others, events = (max(each, 1) for each in classes)
        n, noise = others + events, released.approximation.variance
        share = events / n
        # Wilson's interval, for as many people as would have the same variance with no noise.
        spread = wald.critical**2 / n * (1 + noise * (share**2 + (1 - share) ** 2) / (events * (1 - share)))
        margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
        lower, upper = ((share + spread / 2 + each) / (1 + spread) for each in (-margin, margin))
        predicted = min(max(risk / max(sum(classes), 1), low), high) if noise else risk / n
        numbers = {"predicted": predicted, "observed": share, "conf_low": lower, "conf_high": upper}
        rows.append(CalibrationBin(above=low, up_to=high, n=n, events=events, **numbers))
    return rows
