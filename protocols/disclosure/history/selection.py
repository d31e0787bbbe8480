"""Finds the sets of people over which a group's numbers are sums of one variable.

A group is first written as a formula of AND and OR over conditions that are true or not for each row, with every
negation and every missing value pushed into those conditions. To find the sets for a variable, the conditions on that
variable are then set to true and to false in every way. What remains does not depend on the variable, so neither does
the verdict on it. For `!(id == 17 & ill == 1)` and `ill`, these are everyone, and everyone but person 17.

A condition that mixes the variable with others is understood only if it is known to be a threshold. Whatever the
variable's value, it is then as it would be at one of the variable's extremes, so each such condition is put at each
extreme in turn. A choice, as ifelse() makes, is an OR of its cases. Any other condition on several
variables is too intricate.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from protocols import limits
from protocols.arrays import Array, Bits
from protocols.formula.factors import Factor, Quantity, Split
from protocols.formula.operations import distinct, presence
from protocols.formula.variables import Vocabulary, possible_values
from protocols.job.people import Group, People, Population
from protocols.rows import MISSING_CODE, Block, Rows

_FREE_CONDITIONS = 6


class Level(NamedTuple):
    """The rows with one of these levels."""

    split: Split
    levels: tuple[int, ...]


class Present(NamedTuple):
    """The rows that have a value of this variable, or those that lack one."""

    variable: str
    present: bool


class Junction(NamedTuple):
    every: bool
    """Whether it is an AND, or else an OR."""
    operands: frozenset[Selection]


Selection = Level | Present | Junction
EVERYONE, NOBODY = Junction(True, frozenset()), Junction(False, frozenset())


def _joined(every: bool, operands: Iterable[Selection]) -> Selection:
    flat: set[Selection] = set()
    for each in operands:
        flat.update(each.operands if isinstance(each, Junction) and each.every == every else [each])
    if (decided := NOBODY if every else EVERYONE) in flat:
        return decided
    return flat.pop() if len(flat) == 1 else Junction(every, frozenset(flat))


def all_of(*operands: Selection) -> Selection:
    return _joined(True, operands)


def conjuncts_of(selection: Selection) -> frozenset[Selection]:
    return selection.operands if isinstance(selection, Junction) and selection.every else frozenset([selection])


def _leaves(selection: Selection) -> Iterator[Level | Present]:
    if isinstance(selection, Junction):
        yield from itertools.chain.from_iterable(map(_leaves, selection.operands))
    else:
        yield selection


def _replaced(selection: Selection, replace: Callable[[Selection], Selection | None]) -> Selection:
    if (new := replace(selection)) is not None:
        return new
    if isinstance(selection, Junction):
        return _joined(selection.every, [_replaced(each, replace) for each in selection.operands])
    return selection


@functools.lru_cache(4096)
def variables_in(selection: Selection) -> frozenset[str]:
    names = ([leaf.variable] if isinstance(leaf, Present) else leaf.split.variables for leaf in _leaves(selection))
    return frozenset().union(*names)


@functools.lru_cache(4096)
def selectors_in(selection: Selection) -> frozenset[str]:
    """The variables whose values, and not only their presence, choose the people."""
    return frozenset().union(*(leaf.split.variables for leaf in _leaves(selection) if isinstance(leaf, Level)))


def selectors_in_any(selections: Iterable[Selection]) -> frozenset[str]:
    return frozenset().union(*map(selectors_in, frozenset().union(*map(conjuncts_of, selections))))


def without_needs(selection: Selection) -> Selection:
    return Junction(True, frozenset(each for each in conjuncts_of(selection) if not isinstance(each, Present)))


@functools.lru_cache(4096)
def wording(selection: Selection) -> str:
    """The same at every member, whatever the order in which Python holds the operands."""
    if isinstance(selection, Junction):
        return f"{'all' if selection.every else 'any'}({', '.join(sorted(map(wording, selection.operands)))})"
    return repr((selection.split.label, selection.levels) if isinstance(selection, Level) else tuple(selection))


# From a group to a formula


def _having(split: Split, levels: tuple[int, ...]) -> Selection:
    if split.choice and len(split.variables) > 1:
        test, yes, no = split.choice
        assert isinstance(yes, Split) and isinstance(no, Split)
        return _chosen(test, _having(yes, levels), _having(no, levels))
    match split.operator, levels:
        case "always", _:
            return EVERYONE if split.new_codes[0] in levels else NOBODY
        case "regroup", _:
            *old, lacking = (code in levels for code in split.new_codes)
            inner = (
                _having(split.operands[0], tuple(itertools.compress(itertools.count(), old))) if any(old) else NOBODY
            )
            unknown = _opposite(_has_value(split.operands[0], ignoring_gaps=False)) if lacking else NOBODY
            return Level(split, levels) if unknown is None else _joined(False, [inner, unknown])
        case "is.na", (level,):
            gaps = (Present(name, not level) for name in split.variables)
            return _joined(not level, [*gaps, *(Level(each, (1 - level,)) for each in split.operands)])
        case "cut", (first, *_) if levels == tuple(range(first, first + len(levels))):
            return all_of(Level(split.operands[first], (1,)), Level(split.operands[first + len(levels)], (0,)))
        case "!", (level,):
            return _having(split.operands[0], (1 - level,))
        case "&" | "|", (level,):
            return _joined((split.operator == "&") == level, [_having(each, levels) for each in split.operands])
        case ":", (level,):
            cell = np.unravel_index(level, [len(each.levels) for each in split.operands])
            return all_of(*(_having(each, (int(at),)) for each, at in zip(split.operands, cell, strict=True)))
        case None, _:
            return Level(split, levels)
    return _joined(False, [_having(split, (level,)) for level in levels])


def _chosen(test: Split, yes: Selection, no: Selection) -> Selection:
    return _joined(False, [all_of(_having(test, (1,)), yes), all_of(_having(test, (0,)), no)])


def _opposite(selection: Selection) -> Selection | None:
    """Everyone else, if only gaps in the data choose the people."""
    if isinstance(selection, Junction):
        operands = list(map(_opposite, selection.operands))
        known = [each for each in operands if each is not None]
        return _joined(not selection.every, known) if len(known) == len(operands) else None
    return Present(selection.variable, not selection.present) if isinstance(selection, Present) else None


def _has_value(factor: Factor, *, ignoring_gaps: bool) -> Selection:
    """With `ignoring_gaps`, only the people whom the expression itself leaves without a value are out."""
    parts = factor.operands if isinstance(factor, Split) and factor.operator == ":" else factor.needs
    if parts is not None:
        return all_of(*(_has_value(each, ignoring_gaps=ignoring_gaps) for each in parts))
    if isinstance(factor, Quantity) and factor.constant is not None:
        return NOBODY if math.isnan(factor.constant) else EVERYONE
    if isinstance(factor, Split) and factor.operator == "always":
        return _having(factor, tuple(range(len(factor.levels))))
    if factor.choice:
        decided, yes, no = (_has_value(each, ignoring_gaps=ignoring_gaps) for each in factor.choice)
        if all_of(decided, yes) == all_of(decided, no):
            return all_of(decided, yes)
        gaps = (Present(name, False) for name in factor.choice[0].variables if ignoring_gaps)
        return _joined(False, [_chosen(factor.choice[0], yes, no), *gaps])
    if isinstance(factor, Quantity) and factor.form and factor.form.finite:
        gaps = (Present(name, True) for name in factor.form.mentions if not ignoring_gaps)
        return all_of(*gaps, *(_has_value(each, ignoring_gaps=ignoring_gaps) for each in factor.conditions))
    if ignoring_gaps and (factor.total or (isinstance(factor, Split) and factor.gapless)):
        return EVERYONE
    complete = all_of(*(Present(name, True) for name in factor.variables))
    if factor.total:
        return complete
    if isinstance(factor, Quantity):
        defined: Selection = Level(presence(factor), (1,))
    elif factor.gapless:
        # Where only gaps in the data leave a condition undecided, its levels show all that this depends on.
        defined = _joined(False, [complete, Level(dataclasses.replace(presence(factor), fixed=True), (1,))])
    else:
        defined = _having(factor, tuple(range(len(factor.levels))))
    return _joined(False, [defined, *(Present(name, False) for name in factor.variables if ignoring_gaps)])


class Selector:
    """Reads the groups of one job. A model's hundreds of groups share one population, which is read once."""

    def __init__(self) -> None:
        self._population = functools.cache(self._population_of)

    @staticmethod
    def _population_of(population: Population, split: frozenset[Split], ignoring_gaps: bool) -> Selection:
        needs = (_has_value(each, ignoring_gaps=ignoring_gaps) for each in population.needs if each not in split)
        return all_of(*(_having(each, (1,)) for each in population.conditions), *needs)

    def read(self, group: Group, *, ignoring_gaps: bool = False) -> Selection:
        population = self._population(group.population, frozenset(split for split, _ in group.levels), ignoring_gaps)
        return all_of(population, *itertools.starmap(_having, group.levels))


def is_intricate(group: Group) -> bool:
    """Whether its conditions could draw nearly any set, or hide how they depend on a variable."""
    totals = [sum(each.comparisons for each in group.population.conditions)]
    for factor in (*group.population.needs, *(split for split, _ in group.levels)):
        totals += [each.comparisons for each in ((factor,) if isinstance(factor, Split) else factor.splits)]
    numbers = [each for each in group.population.needs if isinstance(each, Quantity)]
    return max(totals) > limits.COMPARISONS or any(each.intricate for each in numbers)


def compounded(selection: Selection) -> frozenset[str]:
    """The variables of its compound conditions, which are those on several variables that are not a plain AND.

    Such a condition can add a stranger to a group of people who are alike.
    """
    worded = (
        variables_in(each)
        for each in conjuncts_of(selection)
        if any(isinstance(leaf, Level) and not leaf.split.fixed for leaf in _leaves(each))
    )
    return frozenset().union(*(names for names in worded if len(names) > 1))


def pieces_of(group: Group) -> list[Group]:
    """The parts of the group that the kinks, steps and conditions in its numbers mark off, alone and together.

    A sum of `pmin(x, 60)`, or of anything times that, is a sum over everyone plus one over those above 60.
    """
    numbers = (each for each in group.population.needs if isinstance(each, Quantity))
    settled = {family for split, _ in group.levels for family in split.settles}
    families = distinct(family for each in numbers for family in each.pieces if family not in settled)
    if math.prod(len(each) + 1 for each in families) > limits.PIECES:
        raise TooIntricate
    pieces = [group]
    for family in families:
        pieces += [each.having(split, [level]) for each in pieces for split, level in family]
    return pieces[1:]


def with_operands(selection: Selection) -> Iterator[Selection]:
    """The selection, and then each alternative of an OR in it, among those who meet the rest.

    Otherwise three unions could count everyone twice but one person, whose value the parity of the total would give.
    """
    yield selection
    conjuncts = conjuncts_of(selection)
    for junction in sorted((each for each in conjuncts if isinstance(each, Junction)), key=wording):
        alternatives = [each for each in junction.operands if selectors_in(each)]
        for each in sorted(alternatives, key=wording) if alternatives[1:] else ():
            yield from with_operands(all_of(*conjuncts - {junction}, each))


# From a formula to one variable's sets


class TooIntricate(Exception):
    """A variable's sets cannot be listed: it is in too many conditions, or in one that is not understood."""


@functools.lru_cache(4096)
def _in_conditions(selection: Selection) -> frozenset[str]:
    """The variables of which it asks more than a value. A cache outlasts its job, so it must give no splits."""
    conditions = (each for each in conjuncts_of(selection) if not (isinstance(each, Present) and each.present))
    return frozenset().union(*map(variables_in, conditions))


def sets_for(selection: Selection, variable: str) -> list[Selection]:
    """Each set that the selection can be, whatever the variable's values."""

    def is_free(each: Selection) -> bool:
        own = variables_in(each)
        return own == {variable} or (isinstance(each, Level) and each.split.fixed and variable in own)

    conjuncts = conjuncts_of(selection)
    # A model asks this for each of its many covariates, in each of its groups.
    candidates = conjuncts if variable in _in_conditions(selection) else [Present(variable, True)]
    involved = [each for each in candidates if variable in variables_in(each)]
    rest = Junction(True, conjuncts - {each for each in involved if is_free(each)})
    if rest.operands.isdisjoint(involved):
        return [rest if len(rest.operands) > 1 else all_of(rest)]

    free: set[Selection] = set()
    _replaced(rest, lambda each: free.add(each) or each if is_free(each) else None)  # type: ignore[func-returns-value]
    unfree = _replaced(rest, lambda each: Present(variable, True) if each in free else None)
    mixed = {each for each in _leaves(unfree) if isinstance(each, Level) and variable in each.split.variables}
    if len(free) + len(mixed) > _FREE_CONDITIONS or not all(each.split.monotone for each in mixed):
        raise TooIntricate
    found = set()
    for truths in itertools.product((NOBODY, EVERYONE), repeat=len(free)):
        for outcomes in _outcomes(list(mixed), variable):
            found.add(_replaced(rest, dict(zip((*free, *mixed), (*truths, *outcomes), strict=True)).get))
    return sorted(found - {NOBODY}, key=wording)


_EXTREMES = ("lowest", "highest", "highest negative", "zero", "lowest positive")
_ONE_STRETCH = (("lowest", "highest"),)
_EITHER_SIDE = (("lowest", "highest negative"), ("zero",), ("lowest positive", "highest"))


@dataclasses.dataclass(frozen=True)
class _AtExtreme(Split):
    """A condition on several variables, as it would be if one of them were at an extreme of the site's values."""

    variable: str = ""
    extreme: str = ""
    finite: bool = False
    """Whether it is missing where a side is infinite."""
    inner: Split | None = None


def _sides(split: Split) -> list[Quantity]:
    return [each for each in split.needs or () if isinstance(each, Quantity)]


def _outcomes(thresholds: list[Level], variable: str) -> Iterator[tuple[Selection, ...]]:
    """For any row and value of the variable, one of these agrees with each threshold."""
    yield (NOBODY,) * len(thresholds)  # if the value is missing
    bends = any(side.form and variable in side.form.bends for each in thresholds for side in _sides(each.split))
    for ends in (_EITHER_SIDE if bends else _ONE_STRETCH) if thresholds else ():
        yield from itertools.product(*(_at_extremes(each, variable, ends) for each in thresholds))


def _at_extremes(threshold: Level, variable: str, ends: tuple[str, ...]) -> Iterator[Selection]:
    split, probes = threshold.split, [(end, False) for end in ends]
    # Where c is zero, (a - b)/c is infinite at both extremes of a, and yet missing in between.
    if any(side.form and side.form.can_have_a_hole_in(variable) for side in _sides(split)):
        probes.append((ends[0], True))
    for extreme, finite in probes:
        label = f"{split.label} at the {extreme} {variable}{', if finite' * finite}"
        others = split.variables - {variable}
        probe = _AtExtreme(
            label, others, split.levels, split.codes, variable=variable, extreme=extreme, finite=finite, inner=split
        )
        yield Level(probe, threshold.levels)


# At a site


class Evaluator:
    """Finds selections among a site's rows."""

    def __init__(self, people: People) -> None:
        self._people = people
        self._extremes = functools.cache(self._extremes_of)
        self._seen: set[Selection] = set()
        self._always_true: set[Selection] = set()

    def simplified(self, selection: Selection) -> Selection:
        """Without what is true of every row here, so that equal sets are found once."""
        operands = conjuncts_of(selection)
        self._always_true.update(filter(self._is_always_true, operands - self._seen))
        self._seen |= operands
        return Junction(True, operands - self._always_true)

    def _is_always_true(self, selection: Selection) -> bool:
        return isinstance(selection, Present) and selection.present and self._people.gaps(selection.variable) is None

    def members(self, selection: Selection) -> Bits:
        return self._people.eligible & self._rows(selection)

    def _rows(self, selection: Selection) -> Bits:
        people = self._people
        match selection:
            case Junction(every, operands):
                start = people.eligible if every else np.zeros_like(people.eligible)
                return functools.reduce(np.bitwise_and if every else np.bitwise_or, map(self._rows, operands), start)
            case Present(variable, present):
                lacking = people.lacking([variable])
                return ~lacking if present else lacking
            case Level(_AtExtreme(inner=Split() as inner) as probe, levels):
                value = self._extremes(probe.variable)[probe.extreme]
                codes = functools.partial(_codes_with, inner, probe.variable, value, probe.finite)
                return people.having(dataclasses.replace(probe, codes=codes), levels)
        return people.having(*selection)

    def _extremes_of(self, variable: str) -> dict[str, float]:
        """The lowest value stands in for an extreme that no row has."""
        of_blocks = self._people.rows.map(lambda block: _extremes(block[variable]))
        found = _extremes(np.concatenate([np.zeros(0), *of_blocks]))
        return dict(zip(_EXTREMES, np.nan_to_num(found, nan=np.nan_to_num(found[0])).tolist(), strict=True))


def _extremes(values: Array) -> Array:
    """In the order of `_EXTREMES`, with NaN for any that there is not."""
    least, most = (functools.partial(each.reduce, values, initial=np.nan) for each in (np.fmin, np.fmax))
    return np.array([least(), most(), most(where=values < 0), least(where=values == 0), least(where=values > 0)])


def _codes_with(split: Split, variable: str, value: float, finite: bool, block: Block) -> Array:
    block = block.with_value(variable, value)
    codes = split.codes(block)
    for side in _sides(split) if finite else ():
        codes = np.where(np.isinf(side.values(block)) & (side.constant is None), MISSING_CODE, codes)
    return codes


# What a selection means, however it is worded


def meaning(selection: Selection, vocabulary: Vocabulary) -> str:
    """Equal only for selections that are the same on any data. `age > 54` and `!(55 > age)` are, for whole years."""
    if len(names := variables_in(selection)) == 1:
        (name,) = names
        if (values := possible_values(vocabulary.variables[name])) is not None:
            people = People(Rows(len(values), {name: values}), np.ones(len(values), np.bool_))
            return f"{name!r} in {hashlib.sha256(Evaluator(people).members(selection).tobytes()).hexdigest()}"
    if not isinstance(selection, Junction) or len(names) < 2:
        return wording(selection)
    by_variables: dict[object, list[Selection]] = {}
    for each in selection.operands:
        by_variables.setdefault(own if len(own := variables_in(each)) == 1 else each, []).append(each)
    meanings = sorted(meaning(_joined(selection.every, each), vocabulary) for each in by_variables.values())
    return repr((selection.every, meanings))
