"""The times that a curve takes by itself, and its risk table."""

import numpy as np
import pytest

from protocols.analyses.kaplan_meier.analysis import KaplanMeier, KaplanMeierRequest
from protocols.consortium.codebook import Codebook
from protocols.models.survival.follow_up import FollowUp
from protocols.models.survival.ladder import Ladder, covered
from tests.conftest import FORGETFUL
from tests.support import cohort, registry
from tests.support.analyst import InMemory
from tests.support.memory import MemoryConsortium

CURVE = "Surv(time, event) ~ 1"


def ladder(*bounds, **unit):
    codebook = Codebook(variables={"time": cohort.number(*bounds) | unit, "event": cohort.FLAG})
    return Ladder(FollowUp(KaplanMeier(KaplanMeierRequest(formula=CURVE), codebook).plan, CURVE))


@pytest.mark.parametrize(
    ("bounds", "unit", "end", "table", "finer"),
    [
        ((0, 36500, 0), "days", 2191, [365, 730, 1095, 1461, 1826], {90, 180, 545}),
        ((0, 500, 0), "months", 300, [60, 120, 180, 240], {6, 12, 24, 36}),
        ((0, 20, 2), "years", 6, [1, 2, 3, 4, 5], {0.5, 1.5}),
        ((42, 110, 0), "years", 100, [50, 60, 70, 80, 90], {45, 55}),
        ((0, 3, 0), "days", 3, [1, 2], set()),
        ((0, 100, 0), "days", 1, [1], set()),
    ],
)
def test_times_are_round_for_their_unit_whatever_the_codebook_allows(bounds, unit, end, table, finer):
    found = ladder(*bounds, unit=unit).before(end, 60)
    assert found.times[found.tabled].tolist() == table
    assert finer <= set(found.times) and len(set(found.times)) == len(found.times) <= 60
    # Whichever two times are shown, one side of a cut lies between them, unless both are the table's.
    for first, second in zip(*np.triu_indices(len(found.times), 1), strict=True):
        (_, start, after), (before, stop, _) = found.sides[first], found.sides[second]
        assert found.tabled[[first, second]].all() or (
            (after <= stop and not found.tabled[first]) or (before >= start and not found.tabled[second])
        )


def test_a_time_that_one_thin_group_hides_gets_a_cover_unless_that_costs_most_of_a_curve():
    shown = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 1, 0], [1, 0, 0, 1, 1]], bool)
    thin = np.array([[0, 0, 0, 0, 0], [0, 0, 0, 0, 0], [0, 1, 0, 0, 0]], bool)
    assert np.argwhere(covered(shown, thin) != shown).tolist() == [[1, 1]]
    unequal = np.array([[1, 1, 1, 1, 1], [0, 1, 0, 0, 0]], bool)
    assert (covered(unequal, ~unequal) == unequal).all()


def test_a_default_curve_is_fine_has_safe_steps_and_leaves_later_curves_exact(tmp_path):
    study = registry.write(tmp_path, sizes=(600, 450, 350))
    memory = MemoryConsortium(study)
    result = memory.run("kaplan_meier", formula="Surv(days, died) ~ sex")
    for sex, people in study.pooled.groupby("sex"):
        times = [row.time for row in result.rows if row.group == sex]
        assert len(times) >= 15 and np.histogram(people.days[people.died == 1] - 0.5, [-1, *times, 999])[0].min() >= 6
        cells = [each for each in result.risk_table if each.group == sex]
        assert [each.time for each in cells] == [90, 180, 270, 365][: max(len(cells), 3)]
        assert [each.n_risk for each in cells] == [(people.days >= each.time).sum() for each in cells]
    later = [("1", None), ("treated", [90, 180])]
    results = [memory.run("kaplan_meier", formula=f"Surv(days, died) ~ {by}", times=times) for by, times in later]
    assert not any(each.approximate for each in (result, *results))
    assert "At round times" in str(result.report())


def complete_follow_up(folder, lost, sites=None):
    """Three people die on each of 90 days, and 60 outlive them. Those who are `lost` come last."""
    time, event = [*np.arange(1, 91).repeat(3), *[100] * 60, *lost], [1] * 270 + [0] * (60 + len(lost))
    more = {"site": [*"abc" * 110, *sites]} if sites else {}
    return registry.small_study(folder, 100, time=time, event=event, **more)


def test_a_number_that_stands_in_for_a_hidden_one_tells_nothing_of_the_few_who_were_lost(tmp_path):
    tables = []
    for name, lost in (("early", [3, 4]), ("late", [35, 77])):
        (tmp_path / name).mkdir()
        study = complete_follow_up(tmp_path / name, lost)
        result = MemoryConsortium(study).run("kaplan_meier", formula=CURVE, times=[20.5, 40.5, 60.5])
        assert not result.approximate and {row.n_risk for row in result.rows} == {None}
        assert all(
            abs(each.about - (study.pooled.time >= each.time).sum()) <= each.margin for each in result.risk_table
        )
        tables.append([each.about for each in result.risk_table])
    assert tables == [[272, 212, 152]] * 2
    assert "≈272" in str(result.report()) and "to within 9" in str(result.report())


def test_a_figure_marks_the_stand_ins_unless_every_count_has_noise(tmp_path):
    members, marked = InMemory(complete_follow_up(tmp_path, [3, 4])), []
    for where in ("time > 0", "time != 50"):
        result = members.kaplan_meier(CURVE, [20.5, 40.5], where=where)
        assert any(each.about for each in result.risk_table)
        marked.append((bool(result.approximate), any(map(any, result.plot_data()["about"].values()))))
    assert marked == [(False, True), (True, False)]


def test_nothing_stands_in_where_it_would_be_far_off_or_show_a_few_people(tmp_path):
    memory = MemoryConsortium(complete_follow_up(tmp_path, [30] * 20, "a" * 20), FORGETFUL)
    result = memory.run("kaplan_meier", formula=CURVE, times=[20.5, 40.5])
    assert [(each.n_risk, each.about) for each in result.risk_table] == [(None, 290), (None, None)]

    (tmp_path / "few").mkdir()
    study = registry.small_study(tmp_path / "few", 100, time=[5] * 9 + [10] * 12 + [50] * 2, event=[0] * 9 + [1] * 14)
    (cell,) = MemoryConsortium(study, FORGETFUL).run("kaplan_meier", formula=CURVE, times=[20]).risk_table
    assert cell.n_risk is cell.about is None


@pytest.mark.parametrize(("on_the_day", "n_risk"), [(1, None), (12, 102)])
def test_many_events_at_one_time_do_not_cover_a_few_at_the_next(tmp_path, on_the_day, n_risk):
    """With nobody censored, a number at risk less the survivors is the events of that very day."""
    time = np.repeat([1, 2, 3, 4, 5, 6], [60, 60, 30, on_the_day, 60, 30])
    study = registry.small_study(tmp_path, 12, time=time, event=np.ones_like(time))
    result = MemoryConsortium(study).run("kaplan_meier", formula=CURVE, times=[2, 4])
    assert [row.n_risk for row in result.rows] == [180 + on_the_day, n_risk]
