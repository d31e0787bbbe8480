"""The guards on cohorts, with people built so that each difference is known."""

import datetime
import itertools
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import smpc
from protocols.analyses.cohort import leverage
from protocols.errors import Refused
from tests.support import cohort, linkage
from tests.support.linkage import BORN, EXPOSED, ILL
from tests.support.memory import MemoryConsortium

HISTORY = {"check_differencing": True}
TABLE = {"criteria": {"exposed": EXPOSED, "ill": ILL}, "rows": "exposed", "columns": "ill"}
BOTH = {"criteria": {"exposed": EXPOSED, "ill": ILL}, "require": ["exposed", "ill"]}
KINDS = {"birth": ("birth", ""), "drug": ("prescription", "drug A"), "rash": ("diagnosis", "rash")}
KINDS |= {"other": ("prescription", "drug B"), "asthma": ("diagnosis", "asthma")}


def people(*groups):
    """Each group is a number of people and their records, as "kind@site+day". With no site, they take turns."""
    rows, numbers = [], itertools.count()
    for count, *records in groups:
        for person in itertools.islice(numbers, count):
            for turn, record in enumerate(records):
                what, _, day = record.partition("+")
                kind, _, site = what.partition("@")
                date = datetime.date(2020, 1, 1) + datetime.timedelta(int(day or 0))
                identity = f"X{person}", "Ann", f"N{person}", "2020-01-01"
                rows.append((site or "abc"[(person + turn) % 3], person, *identity, str(date), *KINDS[kind]))
    return pd.DataFrame(rows, columns=["site", "person", *linkage.VARIABLES])


def refusal(memory, **request):
    with pytest.raises(Refused) as raised:
        memory.run("cohort", **request)
    return raised.value


def is_noisy(memory, **request):
    return "counts" in memory.run("cohort", **request).approximate


def exact(memory, **request):
    result = memory.run("cohort", **request)
    assert not result.approximate
    return result


def window(first, last):
    return {
        "criteria": {"born": BORN, "x": EXPOSED | {"after": "born", "within_days": [first, last]}},
        "require": ["x"],
    }


def cells(result):
    return [cell.n for cell in result.cells]


@pytest.mark.parametrize(
    ("groups", "rule"),
    [
        ([(4, "drug", "rash", "drug", "rash", "drug", "rash")], "min_count"),
        ([], "min_count"),
        ([(20, "drug@a", "rash@b")], "min_sites"),
        # Site a knows of twenty, and would learn that one more of its patients fell ill.
        ([(20, "birth", "drug@a", "rash@a"), (1, "drug@a", "rash@b")], "min_outside"),
        # Or that this one did not.
        ([(20, "birth", "drug@a", "rash@a"), (1, "drug@a")], "min_outside"),
        # Records at many sites, or under many spellings, make no more people of two.
        ([(20, "birth", "drug@a", "rash@a"), (2, "drug@b", "rash@b", "drug@c", "rash@c", "birth@a")], "min_outside"),
    ],
)
def test_an_unsafe_cohort_is_refused(tmp_path, groups, rule):
    assert refusal(linkage.consortium(tmp_path, people((30, "birth"), *groups)), **BOTH).rule == rule


@pytest.mark.parametrize("outcome", [["rash@b"], []])
def test_a_criterion_that_everybody_meets_elsewhere_hides_no_subtraction(tmp_path, outcome):
    known = [(10, f"birth@{site}", "drug@a", "rash@a") for site in "bc"]
    memory = linkage.consortium(tmp_path, people(*known, (1, "birth@b", "drug@a", *outcome), (9, "birth@c")))
    criteria = BOTH["criteria"] | {"born": BORN}
    assert refusal(memory, criteria=criteria, require=list(criteria)).rule == "min_outside"


def test_one_person_and_nobody_look_alike(tmp_path):
    aimed = {"known": BORN | {"where": 'date == "2020-01-08"'}, "ill": ILL | {"after": "known"}}
    seen = []
    for outcome in (["rash@c+9"], []):
        frame = people((30, "birth"), (30, "birth", "drug"), (1, "birth@a+7", "other@b", "asthma@c", *outcome))
        memory = linkage.consortium(tmp_path, frame)
        rule = refusal(memory, criteria=aimed, require="ill").rule
        verdicts = (memory.openings[-1][1] == 0).tolist()
        table = memory.run("cohort", criteria=aimed | {"x": EXPOSED}, rows="ill", columns="x")
        seen.append((rule, verdicts, cells(table), table.row_totals, table.column_totals))
    assert seen[0] == seen[1]


def test_refused_jobs_show_no_pattern_with_and_without_a_site(tmp_path):
    frame = people((17, "birth@a", "drug@b"), (11, "birth@a", "drug@c"), (7, "birth@a", "rash@d"))
    memory = linkage.consortium(tmp_path, frame, HISTORY)
    for sites, rule, opened in [
        ("ab", "min_sites", False),
        ("abc", "min_count", True),
        ("abcd", "changing_sites", False),
    ]:
        assert refusal(memory, **BOTH, sites=list(sites)).rule == rule
        assert ("pseudonyms" in dict(memory.openings)) == opened
        memory.restart(*memory.sites)


def test_the_smallest_safe_cohorts_are_answered(tmp_path):
    frame = people((30, "birth"), (2, "birth", "drug@a", "rash@a"), (3, "birth", "drug@a", "rash@b"))
    assert linkage.consortium(tmp_path, frame).run("cohort", **BOTH).n == 5


def test_duplicates_that_only_another_site_can_join_count_once(tmp_path):
    # Site a has ten people twice, and cannot tell. Site b's records join each pair.
    frame = people((10, "birth@a", "birth@a", "birth@b"), (20, "birth@a", "birth@c"))
    twice = frame.index[:30]
    frame.loc[twice[::3], "number"], frame.loc[twice[1::3], "last"] = "", "Other" + frame.number[twice[1::3]]
    assert linkage.consortium(tmp_path, frame).run("cohort").n == 30


def test_a_study_where_each_site_holds_one_kind_of_record_goes_through(tmp_path):
    frame = linkage.generate(1500, errors=0)
    frame["site"], frame["date"] = frame.event, frame.date.replace("", "2021-01-01")
    memory, persons = linkage.consortium(tmp_path, frame, HISTORY), linkage.link(frame, linkage.RULES)
    criteria = linkage.TABLE["criteria"]
    for request in [
        linkage.TABLE,
        linkage.TABLE | {"criteria": criteria | {"ill": ILL | {"value": "asthma"}}},
        linkage.TABLE | {"criteria": criteria | {"exposed": EXPOSED | {"value": "drug B"}}},
        BOTH,
        linkage.TABLE,
    ]:
        result = exact(memory, **request)
        assert (result.n, cells(result)) == linkage.counts(frame, persons, **request)


@pytest.fixture
def small_cell(tmp_path):
    frame = people((40, "birth"), (20, "birth", "drug"), (20, "birth", "rash"), (2, "birth", "drug", "rash"))
    return linkage.consortium(tmp_path, frame, HISTORY)


def test_a_small_cell_is_hidden_with_its_covers_and_ratios(small_cell):
    analyst_job, reply = small_cell.ask({"analysis": "cohort", **TABLE})
    result = analyst_job.finish(reply)
    assert (result.n, cells(result), [total.n for total in result.row_totals]) == (82, [None] * 4, [60, 22])
    assert result.odds_ratio is result.relative_risk is result.fisher is None
    assert small_cell.sites["a"].outcomes == ["suppressed"]
    assert cells(small_cell.run("cohort", **TABLE)) == [None] * 4


def test_a_cell_that_covers_a_small_one_cannot_be_had_another_way(tmp_path):
    groups = (40, "birth"), (20, "birth", "drug+5"), (20, "birth", "rash", "asthma"), (2, "birth", "drug+5", "rash")
    cover = {"criteria": {"born": BORN, "x": {"value": "asthma"}}, "require": ["born", "x"]}
    for order, (first, second) in enumerate([(TABLE, cover), (cover, TABLE)]):
        (folder := tmp_path / str(order)).mkdir()
        memory = linkage.consortium(folder, people(*groups), HISTORY)
        exact(memory, **first)
        result = memory.run("cohort", **second)
        # The twenty with asthma, taken from the 22 with a rash, would leave the two who are exposed and ill.
        assert result.approximate
        assert cells(result) == [None] * len(result.cells)


def test_an_empty_cell_is_shown_unless_a_site_expects_one_patient_in_it(tmp_path):
    groups = (40, "birth"), (21, "birth", "rash")
    shown = linkage.consortium(tmp_path, people(*groups, (21, "birth", "drug", "rash"))).run("cohort", **TABLE)
    assert (cells(shown), shown.odds_ratio) == ([40, 21, 0, 21], None)
    assert shown.relative_risk.estimate == pytest.approx(61 / 21)
    frame = people(*groups, (10, "birth", "drug@b", "rash@b"), (10, "drug@c", "rash@c"), (1, "drug@a", "rash@b"))
    assert cells(linkage.consortium(tmp_path, frame).run("cohort", **TABLE))[2] is None


@pytest.fixture
def by_day(tmp_path):
    """Twelve people are exposed on each of days 1, 5 and 9, and one on day 3."""
    frame = people(*((12, "birth", f"drug+{day}") for day in (1, 5, 9)), (1, "birth", "drug+3"), (12, "birth"))
    return frame, linkage.consortium(tmp_path, frame, HISTORY)


def test_a_window_does_not_show_the_one_person_whom_it_adds_even_after_a_restart(by_day):
    _, memory = by_day
    earlier = exact(memory, **window(0, 2))
    memory.restart(*memory.sites)
    error = refusal(memory, **window(0, 3), allow_trimming=False)
    assert (error.rule, list(error.earlier_jobs)) == ("check_differencing", [earlier.job])
    assert is_noisy(memory, **window(0, 3))
    # The same people in other words, and clearly different ones, stay exact.
    assert [exact(memory, **window(0, last)).n for last in (1, 5)] == [12, 25]


@pytest.mark.long
def test_three_cohorts_do_not_isolate_the_person_on_day_three(by_day):
    _, memory = by_day
    jobs = [exact(memory, **window(*days)).job for days in ((0, 2), (4, 6), (8, 9))]
    # The last has no part in it. A message that left it out would tell where the person is.
    assert list(refusal(memory, **window(0, 6), allow_trimming=False).earlier_jobs) == jobs


def test_four_cohorts_do_not_isolate_the_person_on_day_three(by_day):
    """No two or three of them differ by fewer than twelve people."""
    _, memory = by_day

    def verdicts():
        return [values.size for label, values in memory.openings if label == "verdict: history"]

    assert [exact(memory, **window(*days)).n for days in ((0, 2), (4, 6))] == [12, 12]
    *with_one_before, confirmation = verdicts()
    assert exact(memory, **window(8, 9)).n == 12
    assert is_noisy(memory, **window(0, 9))
    # The parties learn that it fails, and not for which sets.
    assert (verdicts(), confirmation) == (with_one_before, 1)


@pytest.mark.long
def test_of_concurrent_cohorts_that_differ_by_one_person_only_one_is_exact(by_day, tmp_path):
    study = linkage.write(tmp_path, by_day[0])
    policy = {"allow_linkage": True, "linkage_rows": 50, "linkage_events": 50}
    with smpc.local(study.files, study.codebook, policy) as consortium, ThreadPoolExecutor() as pool:
        jobs = {last: pool.submit(consortium.cohort, **window(0, last)) for last in (2, 3)}
        (noisy,) = (last for last, job in jobs.items() if job.result().approximate)
        consortium.restart(*consortium.sites)
        again = consortium.cohort(**window(0, noisy))
        assert (again.n, again.approximate) == (jobs[noisy].result().n, ["counts"])


@pytest.mark.parametrize("others", [[], [(1, "birth@b", "drug@a+5")]])
def test_a_difference_shows_neither_one_sites_people_nor_one_more_to_that_site(tmp_path, others):
    frame = people((12, "birth", "drug+1"), (9, "birth@a", "drug@a+5"), *others)
    memory = linkage.consortium(tmp_path, frame, HISTORY)
    exact(memory, **window(0, 2))
    assert is_noisy(memory, **window(0, 6))


@pytest.mark.parametrize("change", ["withdrawn", "renamed", "redated", "outsider left", "many added", "unrelated"])
def test_the_same_cohort_does_not_show_whether_a_changed_person_is_in_it(by_day, tmp_path, change):
    frame, memory = by_day
    exact(memory, **window(0, 2))
    if change in ("withdrawn", "outsider left"):
        frame = frame[frame.person != (0 if change == "withdrawn" else 40)]
    elif change in ("renamed", "redated"):
        frame.loc[1, "first" if change == "renamed" else "date"] = "Zoe" if change == "renamed" else "2020-01-06"
    else:
        added = people((100,), (15, "birth", "drug+1") if change == "many added" else (1, "asthma"))
        frame = pd.concat([frame, added])
    linkage.write(tmp_path, frame)
    memory.restart(*memory.sites)
    if change in ("many added", "unrelated"):
        assert exact(memory, **window(0, 2)).n == 12 + 15 * (change == "many added")
    else:
        assert is_noisy(memory, **window(int(change == "withdrawn"), 2))


def changed_data():
    """Before and after, with a request whose answers would then differ by a few people or by one site's."""
    base = (12, "birth", "drug+1"), (12, "birth")
    yield people(*base), people(*base, (9, "birth@a")), {}
    yield people(*base), people(*base, (1, "birth", "drug+1"), (20, "birth", "drug+9")), window(0, 2)
    # A record that fits no criterion joins two spellings.
    bridged = people((1, "drug@a", "rash@b", "asthma@c"), (21, "birth", "drug", "rash"), (12, "birth", "drug"))
    bridged.loc[0, "number"], bridged.loc[1, "last"] = "", "Other"
    yield bridged.drop(index=2), bridged, BOTH
    nameless = people((2, "drug@a"), (21, "birth", "drug"))
    nameless.loc[[0, 1], ["number", "first", "last", "born"]] = ""
    yield nameless.drop(index=1), nameless, {"criteria": {"x": EXPOSED}, "require": "x"}


@pytest.mark.parametrize(("before", "after", "request_"), list(changed_data()))
def test_a_count_that_an_update_moves_by_few_people_does_not_show_them(tmp_path, before, after, request_):
    memory = linkage.consortium(tmp_path, before, HISTORY)
    exact(memory, **request_)
    linkage.write(tmp_path, after)
    memory.restart(*memory.sites)
    assert is_noisy(memory, **request_)


def test_other_analyses_do_not_take_one_persons_events_for_people(tmp_path):
    memory = linkage.consortium(tmp_path, people((1, *(f"drug@{site}" for site in "aabbcc"))), HISTORY)
    with pytest.raises(Refused, match="The rows are events"):
        memory.run("table", rows="event")


def test_a_cohort_and_a_table_of_records_do_not_show_the_one_late_prescription(tmp_path):
    frame = people((40, "birth", "drug+1"), (1, "birth", "drug+3"))
    variables = linkage.VARIABLES | {"person": linkage.IDENTIFIER}
    tables = {"events": linkage.EVENTS, "linkage": {"rules": linkage.RULES}, "id": "person", "several_rows": True}
    study = cohort.deal(tmp_path, frame, variables, **tables)
    policy = {"allow_linkage": True, "linkage_rows": 50, "linkage_events": 50}
    nearly = {"criteria": {"x": {"event": "prescription", "where": 'date < "2020-01-03"'}}, "require": ["x"]}
    memory = MemoryConsortium(study, policy)
    assert not memory.run("table", rows="event").approximate
    assert is_noisy(memory, **nearly)
    memory = MemoryConsortium(study, policy)
    exact(memory, **nearly)
    assert memory.run("table", rows="event").approximate


@pytest.mark.long
def test_a_change_of_sites(tmp_path):
    frame = people((12, "birth", "drug+1"), (9, "birth@d", "drug@d+1"), (12, "birth", "rash"), (1, "birth@d", "rash@d"))
    ill = {"criteria": {"born": BORN, "ill": ILL}, "require": ["born", "ill"]}
    three = {"sites": ["a", "b", "c"]}

    memory = linkage.consortium(tmp_path, frame, HISTORY)
    memory.run("cohort", **window(0, 2), **three)
    assert refusal(memory, **window(0, 2)).rule == "changing_sites"
    assert "pseudonyms" not in dict(memory.openings)

    memory = linkage.consortium(tmp_path, frame, HISTORY | {"allow_site_comparison": True})
    assert [exact(memory, **each, **three).n for each in (window(0, 2), ill)] == [12, 12]
    assert exact(memory, **window(0, 2)).n == 21
    assert is_noisy(memory, **ill)  # the consent covers totals, and not one person
    assert refusal(memory, **window(0, 3), **three).rule == "changing_sites"

    # Nobody can tell how many of a cohort's people an absent site had, and the others' approval does not speak for it.
    memory.offline.add("d")
    memory.approve([{"analysis": "cohort", **window(0, 3), **three}])
    assert is_noisy(memory, **window(0, 3), **three)


@pytest.mark.parametrize("elsewhere", [2, 40])
def test_the_ridge_hides_nobody_whom_a_site_isolates_by_subtraction(tmp_path, monkeypatch, elsewhere):
    """A large ridge does to two cohorts what large coefficients do to dozens. Site a knows of the sixty."""
    monkeypatch.setattr(leverage, "RIDGE_BITS", 1)
    groups = (100, "birth", "drug+1"), (60, "birth@a", "drug@a+5", "rash@b"), (elsewhere, "birth@b", "drug@c+5")
    memory = linkage.consortium(tmp_path, people(*groups), HISTORY | {"linkage_rows": 200})
    exact(memory, **window(0, 2))
    assert is_noisy(memory, **window(0, 6)) == (elsewhere < 3)
