import numpy as np
import pytest

from protocols.consortium.messages import Answer
from protocols.errors import ProtocolError
from protocols.job.dealing import deal, written_out
from protocols.mpc.shared import Shared, rebuild
from protocols.sharing.encoding import counts, small_counts


def answers(contributions, threshold=1, parties=3):
    dealt = deal(contributions, threshold, parties)
    made = (Answer(job="0" * 32, round=0, instruction=b"", flags=(), **each._asdict()) for each in dealt)
    return [Answer.decode(each.encode()) for each in made]


@pytest.mark.parametrize(("threshold", "parties"), [(0, 1), (1, 3), (1, 4), (2, 5)])
@pytest.mark.parametrize("size", [4, 5000])
def test_the_parties_hold_shares_of_every_array(threshold, parties, size):
    values = {"a": np.arange(size).reshape(2, -1), "b": np.arange(7), "c": np.arange(3), "none": np.arange(0)}
    sent = answers(
        {name: (counts if name == "b" else small_counts)(each) for name, each in values.items()}, threshold, parties
    )
    assert [len(each.encode()) < 500 for each in sent] == [size == 4 or at < threshold for at in range(parties)]
    for name, each in values.items():
        shares = [Shared.from_vector(written_out(answer).shares[name]) for answer in sent]
        assert rebuild(shares, threshold).tolist() == each.tolist()


def test_each_partys_shares_of_zeros_are_fresh_and_spread_over_the_field():
    zeros = {name: small_counts(np.zeros(5000, int)) for name in "ab"}
    sent = [written_out(each) for _ in range(2) for each in answers(zeros)]
    words = np.array([np.frombuffer(vector.content, "<u4") for each in sent for vector in each.shares.values()])
    assert len(np.unique(words)) > 0.999 * words.size and (abs(words.mean(axis=1) / 2**30 - 1) < 0.06).all()


@pytest.mark.parametrize("fault", ["seed", "shape"])
def test_a_seed_that_cannot_be_right_is_rejected_before_anything_is_drawn(fault):
    answer, *_ = answers({"a": small_counts(np.zeros(5000, int))})
    huge = {"a": answer.shares["a"].model_copy(update={"shape": (1 << 40, 1 << 40)})}
    with pytest.raises(ProtocolError, match="wrong length"):
        written_out(answer.model_copy(update={"seed": b"short"} if fault == "seed" else {"shares": huge}))
