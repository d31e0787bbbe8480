"""The sets found for a variable, against what a condition really selects as that variable changes."""

import contextlib
import random
import re

import numpy as np
import pytest

from protocols.consortium.codebook import Codebook
from protocols.disclosure.history import selection
from protocols.errors import InvalidRequest
from protocols.formula.expressions import Expressions
from protocols.formula.factors import Split
from protocols.job.people import Group, People, Population
from protocols.rows import Rows, from_bits
from tests.support import cohort
from tests.support.history import VARIABLES, exact, mean, noisy, people
from tests.support.memory import MemoryConsortium

SIZE = 48
NUMBERS = [np.nan, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3]
VALUES = {**dict.fromkeys("abc", NUMBERS), **dict.fromkeys("pq", (np.nan, 0, 1)), "f": (-1, 0, 1, 2)}
KINDS = {**dict.fromkeys("abc", cohort.number(-3, 3, 1)), **dict.fromkeys("pq", cohort.FLAG)}
CODEBOOK = Codebook.parse({"variables": KINDS | {"f": cohort.category("u", "v", "w")}}, "The codebook")
COLUMNS = {
    name: np.random.default_rng(at).permutation(np.resize(np.array(values, np.int16 if name == "f" else float), SIZE))
    for at, (name, values) in enumerate(VALUES.items())
}
GRAMMAR = {
    "V": "a;b;c;a;b;c;p;q",
    "K": "0;1;2;-1;0.5;3;1;2;-2;1e16;1e308;1e-320;Inf;-Inf",
    "L": "V;V;V;(L + L);(L - L);(L - K);(K * L);(L / K);-L;difftime(V, V, 'secs')",
    "N": "L;L;L;(N * N);(N / N);(L / V);(L / V);(N)^2;(N)^-1;(L)^0.5;(N)^1.5;(N)^400;log(L);log(L, K);log1p(L);sqrt(L)"
    ";(N * as.numeric(C));(N + N);(N - N);log(N);sqrt(N);exp(N);abs(N);pmin(N, N);pmax(N, K);floor(N);round(N, 1)"
    ";ifelse(C, N, N);ifelse(C, K, K);ifelse(C, N, NA);pmin(V, V, na.rm = TRUE);as.integer(f);(L %/% 2);(L %% 2)"
    ";(N)^ifelse(C, 2, -0.5);case_when(C ~ K, C ~ L)",
    "S": "cut(N, c(-1, 0, 2));cut(N, c(-Inf, 1, Inf), include.lowest = T);f;factor(C);relevel(factor(C), 'TRUE')"
    ";cut(N, c(-Inf, 0, 1, Inf), right = F, include.lowest = T);ifelse(C, 'x', ifelse(C, 'y', NA));interaction(C, f)"
    ";factor(ifelse(C, 1, 2));factor(p + q, levels = 2:1);factor(S, labels = c('x', 'x'))",
    "C": "N > K;N >= K;N < N;N <= K;N == K;N != N;N %in% c(K, K);p;p * q;f == 'u';f %in% c('v', 'w');is.na(N);is.na(C)"
    ";is.na(S);!(C);(C) & (C);(C) | (C);(C) & (C);(C) | (C);factor(C) == 'FALSE';factor(C) %in% 'TRUE';(C) == (C)"
    ";cut(N, 0:2, labels = c('x', 'y')) != 'x';ifelse(C, C, C);ifelse(C, 'x', 'y') == 'x';isTRUE(C)"
    ";complete.cases(N, V);cut(N, 0:2, labels = c('x', 'y')) %in% 'x';xor(C, C);between(N, K, K)",
}


def drawn(rng, text, depth=0):
    """Replaces each capital of the grammar that stands alone."""
    if depth > 7:
        raise InvalidRequest("Too deep.")
    return re.sub(r"\b[VKLNSC]\b", lambda found: drawn(rng, rng.choice(GRAMMAR[found[0]].split(";")), depth + 1), text)


def groups_of(text):
    """All the ways in which a request can choose people by the expression."""
    read = Expressions(CODEBOOK)
    factor = read.factor(read.parse(text))
    needing = Group(Population(needs=(factor,)))
    if not isinstance(factor, Split):
        return [needing, *(needing.having(each, [level]) for each in factor.conditions for level in (0, 1))]
    cells = [needing.having(factor, [level]) for level in range(len(factor.levels))]
    return [needing, *cells, *[Group(Population((factor,)))] * factor.logical]


def people_with(**changed):
    columns = COLUMNS | {name: np.full(SIZE, value, COLUMNS[name].dtype) for name, value in changed.items()}
    return People(Rows(SIZE, columns), np.ones(SIZE, bool))


def sets_for(group, variable):
    """None if the group is intricate."""
    with contextlib.suppress(selection.TooIntricate):
        if not selection.is_intricate(group):
            return selection.sets_for(selection.Selector().read(group), variable)
    return None


def check(text):
    """Returns for how many groups and variables sets were found."""
    site, understood = people_with(), 0
    evaluator = selection.Evaluator(site)
    for group in (groups := groups_of(text)):
        read = selection.Selector().read(group)
        assert np.array_equal(evaluator.members(read), site.members(group)), text
        for variable in selection.variables_in(read):
            if (sets := sets_for(group, variable)) is None:
                continue
            understood += 1
            found = np.array([from_bits(evaluator.members(each), SIZE) for each in sets]).reshape(-1, SIZE)
            real = np.array(
                [from_bits(people_with(**{variable: value}).members(group), SIZE) for value in VALUES[variable]]
            )
            assert not (real.any(0) & ~found.any(0)).any(), f"{text}: {variable} can put a row in that no set has"
            # Rows that no set tells apart are in or out alike, if the sets agree on them. Who has a level of a split
            # is told by the levels' sets too, which the same request claims.
            cells = groups[1:] if group == groups[0] else []
            others = [evaluator.members(each) for cell in cells for each in sets_for(cell, variable) or ()]
            marks = np.array([*found, *(from_bits(each, SIZE) for each in others)]).reshape(-1, SIZE)
            for mark in np.unique(marks[:, found.all(0)], axis=1).T if sets else ():
                sure = real[:, (mark == marks.T).all(1)]
                assert (sure == sure[:, :1]).all(), f"{text}: {variable} can take a row out that every set has"
    return understood


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.long) for each in range(1, 6))])
@pytest.mark.parametrize("start", ["C", "S", "N"])
def test_the_sets_bound_whatever_a_random_expression_selects(start, seed):
    rng, understood = random.Random(seed), 0
    for _ in range(250):
        with contextlib.suppress(InvalidRequest):
            understood += check(drawn(rng, start))
    assert understood > 100


def test_conditions_that_mean_the_same_select_the_same_rows():
    rng, site, seen, repeats = random.Random(0), people_with(), {}, 0
    for _ in range(1500):
        with contextlib.suppress(InvalidRequest):
            read = Expressions(CODEBOOK)
            group = Group(Population((read.condition(read.parse(text := drawn(rng, "C"))),)))
            meaning, rows = selection.meaning(selection.Selector().read(group), CODEBOOK), site.members(group).tobytes()
            first, its_rows = seen.setdefault(meaning, (text, rows))
            assert rows == its_rows, (first, text)
            repeats += first != text
    assert repeats > 50


@pytest.mark.parametrize(
    "text",
    [
        *("a/b^2 > 1", "a + b > 1", "a - b > c", "a %in% c(1, 2)", "!is.na(a)", "log(a) > 1", "p + q == 1"),
        *("(f == 'u' & a < 1) | (f == 'v' & a < 2)", "(2 - a) * b/(72 * c) < 1", "a - b >= 0 & a - b < 2"),
        *("cut(a/b^2, c(0, 1, 2, Inf))", "!is.na(a - b)", "!is.na(a/b)", "log(a) * b > 1", "(a - b)/c >= -Inf"),
        *("100 * (a - b)/b", "log(a + b)", "(a - b)^2", "a * (f == 'v')", "difftime(a, b, 'weeks') > 1"),
        *("cut(a, 0:2, right = F) == '[0,1)'", "factor(p & a > 1)"),
        *(
            "a < ifelse(f == 'u', 1, 2)",
            "abs(a - b) > 1",
            "pmin(a, b) > 1",
            "log(a/b)",
            "log(a) - log(b)",
            "exp(a) * b",
        ),
        *("(a > 1) + (b > 1) + p >= 2", "ifelse(a > 2, NA, a) > b", "ifelse(p, a, b)", "round(a/b^2, 1) >= 1"),
        *(
            "ifelse(a + b > 1, 'x', ifelse(a + b > 0, 'y', 'z')) == 'y'",
            "cut(a + b, 0:2) == '(0,1]'",
            "pmax(a, b, na.rm = T)",
        ),
        *("case_when(a > 1 & p ~ 'x', a - b > 0 ~ 'y', TRUE ~ 'z')", "factor(p + q)", "cut(abs(a - b), c(0, 1, 9))"),
    ],
)
def test_ordinary_expressions_are_understood(text):
    assert check(text)
    for group in groups_of(text):
        assert all(sets_for(group, name) for name in selection.variables_in(selection.Selector().read(group)))


@pytest.mark.parametrize(
    "text",
    [
        *("(a - 1) * (2 - a) > b", "(a + b)^2 > 1", "1/(a - b) > 1", "log(a - b) < 1", "log(a)^2 > b"),
        *(
            "a - (a + 1e16 - 1e16) > b",
            "0 * (a * 1e308) + b > 0",
            "a - floor(a) > 0.5",
            "a %% 2 == 0",
            "(a + b)/(a + b)",
        ),
        *("sqrt(a + b) * sqrt(1 - a - b)", "is.na(a > 1 & b > 1)", "floor(a + b) == 1"),
        *("abs(abs(abs(abs(abs(a - 1) - 1) - 1) - 1) - 1) > 0.5", "a * b - floor(a) > 1"),
    ],
)
def test_what_can_turn_twice_is_intricate(text):
    assert sets_for(groups_of(text)[-1], "a") is None


class TestTwoAnswersGiveNobodysValue:
    """Each request leaves out person 20 alone, though it seems to hold everyone at each variable's extremes."""

    @pytest.fixture
    def members(self, tmp_path):
        return MemoryConsortium(cohort.deal(tmp_path, people(), VARIABLES))

    @pytest.mark.parametrize(
        "where",
        [
            "!is.na((serial - 20)/0)",
            "!(is.na((serial - 20)/0) & is.na((z - {z})/0))",
            "factor(serial == 20 & x > {low} & x < {high}) == 'FALSE'",
            "factor(serial == 20 & x > {low} & x < {high}) %in% 'FALSE'",
            "1e9 * (serial - 20)^2 > (x - {low}) * ({high} - x)",
            "(1e4 * (serial - 20) + x - {x})^2 > 1e-6",
            "is.na(cut(1e4 * (serial - 20) + x, c({low}, {high})))",
            "is.na(sqrt(1e4 * (serial - 20) + x - {low}) * sqrt({high} - x - 1e4 * (serial - 20)))",
        ],
    )
    def test_a_condition(self, members, where):
        person = people().query("serial == 20").iloc[0]
        where = where.format(x=person.x, z=person.z, low=person.x - 0.01, high=person.x + 0.01)
        assert exact(mean(members)).rows[0].n == 300
        noisy(mean(members, where=where))

    @pytest.mark.parametrize(
        "term",
        ["I((serial - 20)/0)", "I(x + patchy > 0)", "I(!(x > 1e9 | patchy > 0))", "I(z * (x > 1e9 | patchy > 0))"],
    )
    def test_a_term_that_only_drops_rows(self, members, term):
        exact(mean(members))
        assert members.run("glm", formula=f"x ~ 1 + {term} - {term}").approximate

    @pytest.mark.parametrize("where", ["serial + x > 200", "serial - x > 100", "serial/x^2 > 0.03", "!is.na(x/z)"])
    def test_an_ordinary_condition_is_exact(self, members, where):
        exact(mean(members, "y", where))


def test_a_condition_is_not_taken_for_an_earlier_jobs_with_the_same_label():
    def sets(fixed):
        split = Split("a - b <= 5", frozenset("ab"), ("FALSE", "TRUE"), None, fixed=fixed, monotone=True)
        return selection.sets_for(selection.Level(split, (1,)), "a")

    assert [len(sets(fixed)) for fixed in (True, False, True)] == [1, 2, 1]
