"""Backups, and what a member takes back from the parties. `test_a_year` does it all through the daemons."""

import shutil
import time

import pytest

import smpc
from parties import founding
from parties.audit import read_lines
from parties.site.custody import recovery
from parties.site.custody.decisions import Custody
from protocols.consortium.audit import verify_log
from protocols.consortium.messages import HistoryTally, Holdings, Order
from protocols.consortium.policy import Policy
from smpc._local_founding import found
from tests.support import cohort
from tests.support.members import command, eventually, succeed

NOTHING = HistoryTally()


@pytest.fixture
def folder(study):
    yield (made := found(study.files, study.codebook))
    shutil.rmtree(made)


def custody_of(folder, name="site-1"):
    return Custody(founding.config_path(folder, name))


def held_of(custody, history=NOTHING):
    return Holdings(checkpoint=custody.log.checkpoint(), memo=recovery.sign_memo(custody, history))


def verified(custody, checkpoints):
    cards = custody.definition.manifest.cards_of("site-1")
    return verify_log(read_lines(custody.state), cards, [("party-1", each) for each in checkpoints])


def refuse(custody, number):
    fields = {"analyst": "analyst", "job": f"{number:032}", "issued": time.time(), "timeout": 1, "request": str(number)}
    custody.budgets.open(Order(manifest=b"", **fields), Policy(), "site-1")
    custody.budgets.close(fields["job"], "refused")


@pytest.mark.parametrize("own_entries", [0, 1, 9], ids=["at once", "after a start", "long after"])
def test_a_restore_is_noticed_nothing_goes_back_and_the_log_verifies(folder, tmp_path, own_entries):
    custody = custody_of(folder)
    refuse(custody, 1)
    early = held_of(custody)
    succeed("backup", tmp_path / "monday", custody.config_path)
    refuse(custody, 2), refuse(custody, 3), custody.revoke("analyst"), custody.pause()
    late = held_of(custody)
    assert not any(recovery.is_behind(custody, NOTHING, each) for each in (early, late))
    custody.close()
    shutil.rmtree(custody.state)
    shutil.copytree(tmp_path / "monday" / "state", custody.state)

    custody, checkpoints = custody_of(folder), [early.checkpoint, late.checkpoint]
    for _ in range(own_entries):
        custody.log.record("started")
    assert recovery.is_behind(custody, NOTHING, late) and custody.budgets.spent("analyst").refusals == 1
    with pytest.raises(smpc.DataError, match="smpc recover"):
        verified(custody, checkpoints)
    assert recovery.recover(custody, checkpoints, [late, early]) == (2, 5)
    assert custody.budgets.spent("analyst") == (3, 3, 0, 0) and custody.is_revoked("analyst") and custody.paused
    assert not recovery.is_behind(custody, NOTHING, late)
    assert [entry["lost"] for entry in verified(custody, checkpoints).recoveries] == [[2, 5]]

    # It excuses no later cut, and running it again undoes no later decision.
    custody.resume(), custody.reinstate("analyst")
    assert recovery.recover(custody, checkpoints, [late]) is None
    assert not custody.paused and custody.budgets.spent("analyst") == (0, 0, 0, 0)
    checkpoints.append(custody.log.checkpoint())
    with custody.log.transaction():
        custody.log.db.execute("DELETE FROM audit WHERE number = ?", [len(custody.log)])
    with pytest.raises(smpc.DataError, match="tail has been cut"):
        verified(custody, checkpoints)


def test_a_party_cannot_stop_a_site_with_what_the_site_has_not_signed(folder):
    custody, other = custody_of(folder), custody_of(folder, "site-2")
    custody.log.record("started"), other.pause(), other.revoke("analyst")
    forged = held_of(other)
    forged = forged.model_copy(update={"checkpoint": forged.checkpoint.model_copy(update={"member": "site-1"})})
    assert not recovery.is_behind(custody, NOTHING, forged)
    assert recovery.recover(custody, [], [forged]) is None and not custody.paused


def test_the_loss_of_the_history_alone_is_noticed(folder):
    custody, tally = custody_of(folder), HistoryTally(records=2, jobs={"age": 2}, reserved={"sex": 1})
    custody.log.record("started")
    assert recovery.is_behind(custody, HistoryTally(jobs={"age": 1}), held := held_of(custody, tally))
    assert not recovery.is_behind(custody, HistoryTally(jobs={"age": 2}), held)


def test_a_backup_is_private_replaces_nothing_and_a_recovery_needs_the_parties(folder, tmp_path):
    (custody := custody_of(folder)).pause()
    succeed("backup", target := tmp_path / "new" / "monday", custody.config_path)
    assert {"config.toml", "identity.key", "consortium.toml", "codebook.toml"} <= {
        each.name for each in target.iterdir()
    }
    assert not any(each.stat().st_mode & 0o077 for each in [target, *target.rglob("*.*")])
    assert "exists" in command("backup", target, custody.config_path).text
    assert "within the state folder" in command("backup", custody.state / "copy", custody.config_path).text
    said = command("recover", custody.config_path)
    assert said.code == 6 and "3 do not answer" in said.text


@pytest.mark.long
def test_a_consent_outlasts_restarts_of_the_parties_and_so_does_its_withdrawal(tmp_path):
    study, three = cohort.write(tmp_path, sizes=(150,) * 4, missing=0), ["site-1", "site-2", "site-3"]
    policies = {"site-4": {"allow_site_comparison": True, "min_count": 7}}
    with smpc.local(study.files, study.codebook, site_policies=policies) as consortium:
        consortium.summary("age")
        consortium.stop("site-4")
        time.sleep(0.5)
        consortium.restart("party-1", "party-2", "party-3")
        result = consortium.summary("age", sites=three)
        assert (result.rows[0].n, result.approximate) == (450, [])
        assert result.receipt()["summary"]["policy"]["min_count"] == 7
        expired = consortium.queue({"analysis": "table", "rows": "sex"}, days=1e-6)
        with pytest.raises(smpc.InvalidRequest, match="at most 30 days"):
            consortium.queue({"analysis": "table", "rows": "sex"}, days=31)
        eventually(lambda: consortium.jobs(1)[0]["outcome"] == "failed")
        with pytest.raises(smpc.Unavailable, match="waited in vain for site-4"):
            consortium.fetch(expired)

        consortium.restart("site-4")
        config = founding.config_path(consortium.folder, "site-4")
        config.write_text(config.read_text().replace("allow_site_comparison = true", ""))
        consortium.reload("site-4")
        eventually(lambda: "changing_sites" in (consortium.status().obstacle or ""))
        consortium.stop("site-4")
        with pytest.raises(smpc.Refused, match="changing_sites"):
            consortium.summary("sbp", sites=three)
