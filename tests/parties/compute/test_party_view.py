"""Records all that one real party receives, and holds it to the promises."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from parties.compute import recording
from protocols.consortium.messages import Answer, Exchange, Finished
from protocols.job.dealing import written_out
from protocols.sharing.encoding import REALS, to_floats
from protocols.sharing.field import NARROW, field_with
from smpc._local import LocalConsortium
from smpc._local_founding import found
from tests.support import cohort

REQUESTS = {
    "summary": {"analysis": "summary", "variables": ["age", "years"], "by": "sex"},
    "table": {"analysis": "table", "rows": "outcome", "columns": "sex"},
    "linear": {"analysis": "glm", "formula": "years ~ age + sex"},
    "logistic": {"analysis": "glm", "formula": "died ~ age + sex + year", "family": "binomial"},
}
VERDICTS = {"verdict: small groups", "verdict: history", "verdict: flags"}
IN_A_FIT = VERDICTS | {"verdict: parameter ratio", "pooled moments", "score, information, deviance"}


def watch(study, requests=REQUESTS, policy=None):
    """What party-1 received and opened for each request."""
    views = {}
    with LocalConsortium(found(study.files, study.codebook, policy), 60, {"party-1": recording.PROGRAM}) as consortium:
        before = recording.Transcript([], [])
        for name, request in requests.items():
            consortium.run(request)
            now = recording.read_record(consortium.folder / "party-1")
            views[name] = recording.Transcript(now.received[len(before.received) :], now.opened[len(before.opened) :])
            before = now
    return views


@pytest.fixture(scope="module")
def views(study):
    return watch(study)


def site_shares(view):
    for site, frame in view.received:
        if isinstance(frame, Answer):
            for vector in written_out(frame).shares.values():
                field = field_with(vector.field)
                shares = field.integers(field.from_bytes(vector.content, vector.shape))
                yield site, SimpleNamespace(field=field, shares=shares, fraction_bits=vector.fraction_bits)


def test_no_sites_value_arrives(views, study):
    for view in views.values():
        for site, shared in site_shares(view):
            rows = study.pooled[study.pooled.site == site]
            groups = [rows, *(group for keys in ("sex", ["sex", "outcome"]) for _, group in rows.groupby(keys))]
            own = [
                each
                for group in groups
                for each in (len(group), group.age.sum(), group.years.sum(), (group.age**2).sum())
            ]
            if not shared.field.narrow:
                read = to_floats(shared.field.signed(shared.shares), shared.fraction_bits).ravel()
                assert not np.isclose(read[:, None], own, rtol=1e-3).any()


@pytest.mark.parametrize("narrow", [True, False], ids=["counts", "sums"])
def test_all_that_sites_send_is_uniform(views, narrow):
    shares = [shared for view in views.values() for _, shared in site_shares(view) if shared.field.narrow == narrow]
    positions = np.concatenate([np.asarray(each.shares / each.field.modulus, float).ravel() for each in shares])
    assert len(positions) > 300
    assert stats.kstest(positions, "uniform").pvalue > 1e-6


def test_notes_are_the_same_from_every_site_but_for_its_name(views):
    notes = {}
    for view in views.values():
        for site, frame in view.received:
            if isinstance(frame, Answer):
                note = frame.note and tuple(each for each in frame.note if each != site)
                notes.setdefault((frame.job, frame.round), set()).add(note)
    assert notes and all(len(each) == 1 for each in notes.values())


@pytest.mark.parametrize(
    ("name", "allowed"), [("summary", VERDICTS), ("table", VERDICTS), ("linear", IN_A_FIT), ("logistic", IN_A_FIT)]
)
def test_only_labelled_values_are_opened(views, name, allowed):
    labels = {label for label, _ in views[name].opened}
    assert allowed - VERDICTS <= labels <= allowed


def test_a_verdict_is_zero_or_random(views):
    opened = [each for view in views.values() for label, values in view.opened if label in VERDICTS for each in values]
    assert stats.kstest([value / NARROW.modulus for value in opened if value], "uniform").pvalue > 1e-6


def test_a_fits_moments_are_pooled_and_come_after_its_verdicts(views, study):
    labels = [label for label, _ in views["linear"].opened]
    at = labels.index("pooled moments")
    assert {"verdict: small groups", "verdict: parameter ratio", "verdict: history"} <= set(labels[:at])
    opened = to_floats(REALS.field.signed(np.array(views["linear"].opened[at][1], object)), REALS.fraction_bits)
    rows = study.pooled
    columns = np.array([np.ones(len(rows)), rows.age, rows.sex == "male", rows.years], float)
    np.testing.assert_allclose(opened, (columns @ columns.T)[np.triu_indices(4)], rtol=1e-12)


def test_frame_sizes_do_not_depend_on_the_data(views, tmp_path):
    def sizes(view):
        frames = [(sender, frame) for sender, frame in view.received if isinstance(frame, Answer | Exchange | Finished)]
        return sorted((sender, frame.kind, len(frame.encode())) for sender, frame in frames)

    others = watch(cohort.write(tmp_path, seed=2, sizes=(150, 20_000, 400), missing=0.2))
    for name in ("summary", "table"):
        assert sizes(views[name]) == sizes(others[name])
    # A fit's rounds, and the count in its sealed result, follow from pooled values that the party knows.
    for name in ("linear", "logistic"):
        one, other = ({each for each in sizes(view[name]) if each[1] == "answer"} for view in (views, others))
        assert one == other
