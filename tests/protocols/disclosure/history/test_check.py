"""What the history answers exactly, and what only with noise: differences, changed data, changed sites, approval."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import smpc
from protocols.job import noise
from protocols.job.site import Site
from tests.support import cohort
from tests.support.history import VARIABLES, exact, mean, noisy, people, refusal
from tests.support.memory import MemoryConsortium

BOTH = ["counts", "estimates"]
BANDS = "cut(serial, c(0, 50, 100, 151, 200, 250, 300))"


@pytest.fixture
def members(tmp_path):
    return MemoryConsortium(cohort.deal(tmp_path, people(), VARIABLES))


def among(where):
    return people().query(where)


@pytest.mark.parametrize(
    "wheres",
    [
        [None, "serial != 17"],
        ["serial != 17", None],
        [None, "serial > 4"],
        ["serial != 17", "serial != 18"],
        [None, "serial <= 150", "serial >= 150"],
        ["serial <= 150", "serial >= 150", None],
        ["serial <= 100", "serial <= 200", "serial > 101 & serial <= 200"],
        ["serial <= 60", "serial > 60 & serial <= 140", "serial > 140 & serial < 222", "serial > 222", None],
    ],
)
def test_the_sum_that_would_complete_a_difference_of_a_few_people_has_noise(members, wheres):
    *earlier, last = wheres
    jobs = [exact(mean(members, where=where)).job for where in earlier]
    refused = refusal(mean, members, where=last, allow_trimming=False)
    assert (refused.rule, set(refused.earlier_jobs)) == ("check_differencing", set(jobs))
    noisy(mean(members, where=last), among(last or "serial > 0"))


def test_thirty_people_of_one_site_cannot_be_subtracted(tmp_path):
    frame = people().assign(group=lambda rows: np.where((rows.serial % 3 == 0) & (rows.serial <= 90), "c", "a"))
    members = MemoryConsortium(cohort.deal(tmp_path, frame, VARIABLES))
    exact(mean(members))
    noisy(mean(members, where="group == 'a'"), frame.query("group == 'a'"))


def test_a_member_cannot_subtract_its_own_people_to_leave_two_others(tmp_path):
    chosen = (people().serial % 3 == 0) & (people().serial <= 90) | people().serial.isin([1, 2])
    members = MemoryConsortium(cohort.deal(tmp_path, people().assign(group=np.where(chosen, "c", "a")), VARIABLES))
    exact(mean(members))
    noisy(mean(members, where="group == 'a'"))


@pytest.mark.parametrize(
    "second",
    [
        {"analysis": "summary", "variables": ["x"], "by": "patchy > 50"},
        {"analysis": "summary", "variables": ["x"], "by": "group", "where": "serial != 17"},
        {"analysis": "summary", "variables": ["x"], "where": "patchy > 0"},
        {"analysis": "glm", "formula": "x ~ patchy"},
        {"analysis": "glm", "formula": "y ~ x + patchy"},
        {"analysis": "glm", "formula": "x ~ 1", "weights": "I(serial != 17)"},
        {"analysis": "glm", "formula": "x ~ log(serial - 1.5)"},
    ],
)
def test_other_ways_to_leave_one_person_out(members, second):
    mean(members)
    assert refusal(members.run, **second, allow_trimming=False).rule == "check_differencing"


def test_groups_and_indicators_are_recorded(members):
    exact(mean(members, by="serial <= 150"))
    noisy(mean(members, where="serial <= 151"))
    exact(members.run("glm", formula="y ~ I(serial <= 60) + z"))
    noisy(mean(members, "y", "serial <= 61"))


@pytest.mark.parametrize(
    "other", [{"where": "serial <= 150"}, {"by": "cut(serial, c(20, 50, 80, 120, 150, 280))"}], ids=["set", "bands"]
)
@pytest.mark.parametrize("step", [1, -1])
def test_several_cells_that_add_up_to_nearly_an_earlier_set(members, other, step):
    first, second = ({"by": BANDS}, other)[::step]
    exact(mean(members, **first))
    noisy(mean(members, **second))


def test_cells_that_add_up_exactly_or_differ_safely_are_exact(members):
    asked = ({"by": BANDS}, {"where": "serial <= 151"}, {"where": "serial <= 207"}, {"by": "group"}, {})
    sizes = [sum(row.n for row in exact(mean(members, **options)).rows) for options in asked]
    assert sizes == [300, 151, 207, 300, 300]


def test_what_exposes_nobody_is_exact(members):
    for where in (None, "serial > 6", "serial <= 150", "serial > 150", "serial >= 151", "serial > 0"):
        assert exact(mean(members, where=where)).rows[0].mean == pytest.approx(among(where or "serial > 0").x.mean())
    # Another variable's sums cancel against none of those.
    exact(mean(members, "y", "serial != 17"))


def test_a_person_whom_only_large_coefficients_isolate_is_found(tmp_path):
    """Each step doubles a coefficient, and its people are spread so that no site sees the chain."""
    steps, rows = 14, []
    for step in range(steps):
        # With the sets a, b and c of each step, these three kinds of people force a(k + 1) = 2 a(k).
        for kind in ({f"a{step}", f"b{step}"}, {f"a{step}", f"c{step}"}, {f"b{step}", f"c{step}", f"a{step + 1}"}):
            rows += [(kind, (len(rows) // 16 + at % 2) % 3) for at in range(16)]
    names = sorted({name for kind, _ in rows for name in kind})
    frame = pd.DataFrame([{name: int(name in kind) for name in names} for kind, _ in [*rows, ({"a0"}, 0)]])
    assert np.linalg.svd(frame.to_numpy(float), compute_uv=False)[-1] < 1e-4
    frame = frame.assign(x=np.arange(len(frame)) % 7 + 1, site=[f"site-{at}" for _, at in rows] + ["site-0"])
    variables = dict.fromkeys(names, cohort.FLAG) | {"x": cohort.number()}
    members = MemoryConsortium(cohort.deal(tmp_path, frame, variables), {"min_sites": 2, "min_outside": 0})
    members.approve([{"analysis": "summary", "variables": ["x"], "where": f"{name} == 1"} for name in names[1:]])
    for name in names[1:]:
        exact(mean(members, where=f"{name} == 1"))
    noisy(mean(members, where="a0 == 1"))


class TestVerdictsReadNobody:
    """Each series has the same outcomes whether or not person 20 is ill."""

    @pytest.fixture(params=[0, 1], ids=["well", "ill"])
    def members(self, tmp_path, request):
        frame = people()
        frame.loc[frame.serial == 20, "ill"] = request.param
        return MemoryConsortium(cohort.deal(tmp_path, frame, VARIABLES))

    @pytest.mark.parametrize(
        "where",
        [
            "ill == 1 & serial != 20",
            "!(serial == 20 & ill == 1)",
            "!((serial == 20 | ill == 7) & ill == 1)",
            "ill - serial < -19.5",
            "ill * serial != 20",
            "!(I(serial == 20) * ill > 0)",
            "relevel(factor(serial == 20 & ill == 1), ref = 'TRUE') == 'FALSE'",
        ],
    )
    def test_a_condition_that_turns_on_one_persons_value(self, members, where):
        exact(mean(members, where="ill == 1"))
        noisy(mean(members, "y", where))

    def test_a_set_that_got_noise_does_not_decide_a_later_verdict(self, members):
        exact(members.run("table", rows="ill"))
        noisy(mean(members, where="ill == 1 & serial != 20"))
        exact(mean(members, where="ill == 1"))

    def test_an_excluded_group_cannot_be_grown_until_the_answer_turns_exact(self, members):
        exact(mean(members, where="ill == 1"))
        assert people().query("10 < serial < 20").ill.sum() == 4
        noisy(mean(members, where="ill == 1 & (serial <= 10 | serial > 19)"))
        noisy(mean(members, where="ill == 1 & (serial <= 10 | serial > 20)"))

    def test_the_size_of_the_noise_and_the_jobs_named(self, members):
        first = mean(members, where="ill == 1")
        assert noisy(mean(members, where="ill == 1 & serial != 20")).noise == 3
        refused = refusal(mean, members, where="serial != 20 & ill > 0 & z > 0", allow_trimming=False)
        assert first.job in refused.earlier_jobs and len(refused.earlier_jobs) == 2


def test_the_alternatives_of_a_condition_are_recorded(members):
    """Three unions could count everyone twice but one person, whose value the parity of their total gives."""
    noisy(mean(members, "ill", "(serial > 100 & serial <= 200) | serial == 20"))
    exact(mean(members, "ill", "(serial > 100 & serial <= 200) | serial <= 30"))


def test_a_condition_with_many_comparisons_is_exact_only_by_approval(members):
    twelve, thirteen = (f"!(serial %in% c({', '.join(map(str, range(1, most + 1)))}))" for most in (12, 13))
    exact(mean(members, where=twelve))
    assert "intricate" in str(refusal(mean, members, "y", thirteen, allow_trimming=False))
    noisy(mean(members, "y", thirteen))
    members.approve([{"analysis": "summary", "variables": ["y"], "where": thirteen}])
    assert exact(mean(members, "y", thirteen)).rows[0].n == 287
    noisy(mean(members, "y", "serial > 14"))


def test_a_small_group_gives_few_different_sums_and_a_large_one_many(members):
    forms = ["x", "log(x)", "sqrt(x)"]
    exact(mean(members, where="serial <= 6"))
    noisy(members.run("summary", variables=forms, where="serial <= 6"))
    exact(members.run("summary", variables=forms))
    # Nor by subtraction.
    noisy(members.run("summary", variables=forms, where="serial > 6"))
    exact(members.run("summary", variables=forms, where="serial > 60"))


def test_a_missing_value_is_protected_too(members):
    exact(mean(members, "patchy"))
    noisy(mean(members, "patchy", "serial != 17"))


def test_people_known_to_lack_a_value_cannot_pad_a_difference(tmp_path):
    frame = people().assign(x=lambda rows: rows.x.where(rows.serial > 30))
    members = MemoryConsortium(cohort.deal(tmp_path, frame, VARIABLES))
    exact(mean(members))
    noisy(mean(members, where="serial > 31"))


@pytest.mark.parametrize("later", ["group == 'b'", "group != 'a'", "group %in% c('a', 'c')"])
def test_a_hidden_cell_does_not_follow_from_a_later_count(tmp_path, later):
    frame = people().assign(group=lambda rows: np.where(rows.serial <= 2, "c", np.where(rows.serial <= 99, "b", "a")))
    members = MemoryConsortium(cohort.deal(tmp_path, frame, VARIABLES))
    assert [cell.n for cell in exact(members.run("table", rows="group")).cells] == [201, None, None]
    # The hidden cells' total is known already.
    assert mean(members, where=later).approximate == ([] if later == "group != 'a'" else BOTH)


class TestNoise:
    def test_a_repeat_gives_the_same_answer_however_it_is_worded_and_adds_no_record(self, members):
        mean(members, where="ill == 1")
        first = noisy(mean(members, where="serial != 17 & ill == 1"))
        members.restart(*members.sites)
        for where in ("serial != 17 & ill == 1", "ill & (serial < 17 | serial >= 18)", "!(17 == serial | ill < 1)"):
            assert mean(members, where=where).rows == first.rows
        assert len(members.sites["site-1"].history.records()) == 2
        assert members.sites["site-1"].outcomes == ["repeated"] * 3

    def test_a_group_that_could_hold_a_stranger_uses_a_budget_and_an_exact_answer_does_not(self, members):
        exact(mean(members))
        assert members.sites["site-1"].outcomes == ["answered"]
        noisy(mean(members, where="(x > 49 & x < 51) | (serial == 17 & ill == 1)"))
        assert members.sites["site-1"].outcomes == ["answered", "suppressed"]

    @pytest.mark.parametrize("order", [1, -1])
    def test_a_verdict_that_can_turn_on_somebody_who_is_left_out_uses_a_budget(self, members, order):
        left_out = among("x < 55 & ill == 1").serial.iloc[0]
        first, second = ["ill == 1", f"x > 55 & ill == 1 & serial != {left_out}"][::order]
        exact(mean(members, where=first))
        members.restart(*members.sites)
        noisy(mean(members, where=second))
        assert members.sites["site-1"].outcomes == ["approximate"]

    @pytest.mark.parametrize("ill", [0, 1])
    def test_with_no_verdicts_left_it_turns_on_nobody_and_approval_still_gives_exact_answers(self, members, ill):
        where = f"x > 55 & ill == 1 & serial != {among(f'x < 55 & ill == {ill}').serial.iloc[0]}"
        first = exact(mean(members, where="x > 55 & ill == 1"))
        with mock.patch.object(Site, "verdicts_left", False):
            noisy(mean(members, where=where))
            assert "reinstate" in str(refusal(mean, members, "y", allow_trimming=False))
            assert mean(members, where="x > 55 & ill == 1").rows == first.rows
            members.approve([{"analysis": "summary", "variables": ["x"], "where": where}])
            assert exact(mean(members, where=where)).rows == first.rows

    def test_it_cannot_be_worked_out_from_the_data_and_the_request(self, tmp_path):
        twins = [MemoryConsortium(cohort.deal(tmp_path, people(), VARIABLES)) for _ in range(2)]
        where = f"!(serial %in% c{tuple(range(13))})"
        assert len({noisy(mean(each, where=where)).rows[0].mean for each in twins}) == 2

    def test_equal_noise_does_not_show_that_two_selections_are_equal(self, members):
        mean(members)
        one, other = (noisy(mean(members, where=f"serial != 17 & y != {each}")) for each in (1000, 2000))
        assert one.rows[0].mean != other.rows[0].mean

    def test_it_grows_with_the_number_of_different_requests(self, members):
        mean(members)
        noises = [mean(members, where=f"serial != 17 & y != {1000 + each}").noise for each in range(28)]
        assert noises[:10] == [3] * 10 and noises[-1] >= 3 * 28 / 25
        assert np.diff(noises[-3:]) == pytest.approx([noises[-1] / 28] * 2)

    def test_a_request_with_many_sums_has_more_noise_itself_and_does_not_spoil_later_ones(self, members):
        mean(members)
        conditions = [f"x > {40 + each / 2}" for each in range(31)]  # and the number of people
        many = members.run("table_one", variables=conditions, where=f"!(serial %in% c{tuple(range(13))})")
        assert many.noise == pytest.approx(3 * (32 / 8) ** 0.5)
        assert noisy(mean(members, where="serial != 17")).noise == 3

    @pytest.mark.parametrize("sums", [1, 3, 8, 9, 200])
    def test_all_the_noisy_sums_of_a_variable_tell_no_more_than_fifty_would(self, sums):
        earlier = np.arange(20_000) * min(sums, noise.COUNTED_DRAWS)
        assert 35 < sum(sums / noise.noise_scale(each, sums) ** 2 for each in earlier) <= 50


class TestApproval:
    def test_an_approved_request_is_exact_and_later_ones_are_judged_by_what_they_add(self, members):
        exact(mean(members))
        noisy(mean(members, where="serial > 2"))
        members.approve([{"analysis": "summary", "variables": ["x"], "where": "serial > 2"}])
        assert exact(mean(members, where="serial > 2")).rows[0].mean == pytest.approx(among("serial > 2").x.mean())
        exact(mean(members, by="group"))
        noisy(mean(members, where="serial > 1"))
        noisy(mean(members, where="serial > 3"))


def test_an_earlier_jobs_id_cannot_be_used_to_erase_it(members):
    job, analyst_job = mean(members).job, members.analyst_job

    def with_that_id(request):
        made = analyst_job(request)
        made.job = job
        return made

    members.analyst_job = with_that_id
    with pytest.raises(smpc.Aborted, match="two sets of terms"):
        mean(members, where="serial != 17")
    members.restart(*members.sites)  # now only the history knows the id
    with pytest.raises(smpc.InvalidRequest, match="earlier release"):
        mean(members, where="serial != 17")
    assert all(site.history.records()[0].job == job for site in members.sites.values())


def test_no_flood_of_releases_weakens_the_check_and_large_sites_need_no_secret_test(tmp_path):
    members = MemoryConsortium(cohort.deal(tmp_path, people(9000), VARIABLES))
    exact(mean(members))
    exact(mean(members, where="serial <= 4500"))
    for bound in range(40, 60):
        exact(mean(members, where=f"y > {bound}"))
        assert "masked" not in dict(members.openings)
    assert refusal(mean, members, where="serial >= 4500", allow_trimming=False).rule == "check_differencing"


class TestChangedData:
    @pytest.fixture(params=[{}, {"id": "person"}], ids=["no id", "id"])
    def change(self, tmp_path, request):
        """Releases x and y, and returns a function that reloads the sites with edited rows in a new order."""
        members = MemoryConsortium(cohort.deal(tmp_path, people(), VARIABLES, **request.param))
        mean(members, "x"), mean(members, "y")

        def reload(edit):
            cohort.deal(tmp_path, edit(people()).sample(frac=1, random_state=1), VARIABLES, **request.param)
            members.restart(*members.sites)
            return members

        return reload

    def test_the_history_survives_a_restart_and_a_new_order(self, change):
        members = change(lambda rows: rows)
        assert exact(mean(members)).rows[0].n == 300
        noisy(mean(members, where="serial != 17"))

    def test_a_withdrawn_consent(self, change):
        members = change(lambda rows: rows.drop(index=40))
        noisy(mean(members), people().drop(index=40))
        assert exact(mean(members, "z")).rows[0].n == 299

    @pytest.mark.usefixtures("seeded_noise")
    def test_each_change_has_noise_of_its_own(self, change):
        """With the same draws, the difference of two approximate sums would be the second person's value."""
        answers = [mean(change(lambda rows, gone=gone: rows.drop(index=gone))) for gone in ([40], [40, 41])]
        first, second = (noisy(each).rows[0] for each in answers)
        assert first.n * first.mean - second.n * second.mean != pytest.approx(people().x[41], abs=0.01)

    def test_one_sites_new_people(self, change):
        noisy(mean(change(lambda rows: pd.concat([rows, people(400)[300:].query("site == 'site-2'")]))))

    def test_every_sites_new_people(self, change):
        assert exact(mean(change(lambda rows: pd.concat([rows, people(400)[300:]])))).rows[0].n == 400

    @pytest.mark.parametrize("corrected", [[40], [40, 41, 42]])
    def test_a_few_corrected_values_affect_only_their_variable(self, change, corrected):
        members = change(lambda rows: rows.assign(x=rows.x + rows.serial.isin(corrected)))
        noisy(mean(members, "x"))
        assert exact(mean(members, "y")).rows[0].n == 300
        assert exact(mean(members, "x", "serial > 42")).rows[0].n == 258

    def test_many_corrections_to_another_variable_do_not_mask_one(self, change):
        members = change(lambda rows: rows.assign(x=rows.x + (rows.serial == 40), y=rows.y + (rows.serial > 200)))
        noisy(members.run("summary", variables=["x", "y"]))
        assert exact(mean(members, "y")).rows[0].n == 300

    def test_a_wrong_file_that_is_put_right_leaves_no_mark(self, change):
        change(lambda rows: rows.assign(x=rows.x + (rows.serial == 40)).drop(index=[3, 50]))
        assert exact(mean(change(lambda rows: rows))).rows[0].n == 300


class TestSeveralRows:
    @pytest.fixture
    def members(self, tmp_path):
        """Two visits each, but person 20 missed the second. `x` is the same at both, and `y` is not."""
        second = people().query("serial != 20").assign(ill=1, y=lambda rows: rows.y + rows.serial % 5 + 1)
        frame = pd.concat([people().assign(ill=0), second])
        return MemoryConsortium(cohort.deal(tmp_path, frame, VARIABLES, id="person", several_rows=True))

    def test_a_trait_cancels_between_visits_and_a_measurement_does_not(self, members):
        noisy(mean(members, "x", by="ill"))
        exact(mean(members, "y", by="ill"))

    def test_the_rows_of_a_few_people_are_a_few_people(self, members):
        exact(mean(members, "y"))
        noisy(mean(members, "y", "serial > 3"))
        exact(mean(members, "y", "serial > 9"))


def test_a_reservation_left_by_a_crash_counts_only_if_every_site_holds_it(members):
    for variable, holders in (("y", list(members.sites)), ("x", ["site-1"])):
        job = mean(members, variable).job
        for name, site in members.sites.items():
            record = site.history.records()[-1]
            site.history.strike(job)
            if name in holders:
                record.confirmed = False
                site.history.reserve(record)
    members.restart(*members.sites)
    assert exact(mean(members, "x", "serial != 17")).rows[0].n == 299
    noisy(mean(members, "y", "serial != 17"))


class TestSites:
    THREE = ("site-1", "site-2", "site-3")

    def consortium(self, folder, **site_policies):
        frame = people(400).assign(site=cohort.sites(100, 100, 100, 100))
        return MemoryConsortium(cohort.deal(folder, frame, VARIABLES), site_policies={"site-4": site_policies})

    @pytest.mark.parametrize("order", [(None, THREE), (THREE, None)])
    def test_with_and_without_a_site_needs_its_consent(self, tmp_path, order):
        members = self.consortium(tmp_path)
        job = mean(members, sites=order[0]).job
        refused = refusal(mean, members, sites=order[1])
        assert (refused.rule, refused.earlier_jobs) == ("changing_sites", (job,)) and "site-4" in str(refused)
        for evasion in ({"where": "serial > 3"}, {"variable": "y"}):
            assert refusal(mean, members, sites=order[1], **evasion).rule == "changing_sites"

        members = self.consortium(tmp_path, allow_site_comparison=True)
        assert {exact(mean(members, sites=sites)).rows[0].n for sites in order} == {300, 400}

    def test_consent_covers_the_sites_totals_and_not_its_people(self, tmp_path):
        members = self.consortium(tmp_path, allow_site_comparison=True)
        mean(members, sites=self.THREE)
        noisy(mean(members, where="serial <= 301"))

    def test_nor_does_it_cover_another_sites_person_beside_its_own(self, tmp_path):
        members = self.consortium(tmp_path, allow_site_comparison=True)
        mean(members)
        noisy(mean(members, where="serial < 300", sites=self.THREE))

    def test_a_site_that_alone_asks_for_a_history_stays_protected_while_offline(self, tmp_path):
        study = cohort.deal(tmp_path, people(400).assign(site=cohort.sites(100, 100, 100, 100)), VARIABLES)
        members = MemoryConsortium(study, {"check_differencing": False}, {"site-4": {"check_differencing": True}})
        mean(members)
        members.offline.add("site-4")
        assert refusal(mean, members, sites=self.THREE).rule == "changing_sites"

    def test_a_site_catches_up_with_what_it_missed(self, tmp_path):
        members = self.consortium(tmp_path)
        members.offline.add("site-4")
        mean(members, sites=self.THREE)
        members.offline.clear()
        assert refusal(mean, members).rule == "changing_sites"
        assert exact(mean(members, sites=self.THREE)).rows[0].n == 300
        noisy(mean(members, where="serial != 17", sites=self.THREE))

    def test_many_small_sites_are_tested_in_folds(self, tmp_path):
        frame = people(96).assign(site=lambda rows: [f"site-{each % 12:02}" for each in rows.serial])
        members = MemoryConsortium(cohort.deal(tmp_path, frame, VARIABLES))
        exact(mean(members, by="group"))
        exact(mean(members, where="serial > 12"))
        noisy(mean(members, where="serial > 14"))


def test_of_concurrent_requests_that_conflict_exactly_one_is_exact(tmp_path):
    study = cohort.deal(tmp_path, people(), VARIABLES)

    def ask(target):
        # Each request enters at another party.
        with smpc.connect(consortium.manifest_path, consortium.identity_path) as own:
            own.http_client.parties = own.http_client.parties[target % 3 :]
            return own.summary("x", where=f"serial != {target}")

    with smpc.local(study.files, study.codebook) as consortium, ThreadPoolExecutor(9) as threads:
        results = list(threads.map(ask, range(1, 10)))
    assert sorted(bool(each.approximate) for each in results) == [False] + [True] * 8
