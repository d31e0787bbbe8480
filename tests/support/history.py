"""People for the tests of the history, and its rule in plain text, on the pooled rows, as their oracle."""

import numpy as np
import pandas as pd
import pytest

import smpc
from tests.support import cohort

VARIABLES = {name: cohort.number() for name in ("x", "y", "z", "patchy")} | {
    "serial": cohort.number(0, 200_000, 0),
    "group": cohort.category("a", "b", "c"),
    "ill": cohort.FLAG,
    "person": {"type": "identifier"},
}


def people(n=300):
    """Serial numbers go round the three sites. Person 17 has no `patchy`."""
    rng, serial = np.random.default_rng(5), np.arange(1, n + 1)
    frame = pd.DataFrame(rng.normal(50, 10, (n, 4)).round(3), columns=["x", "y", "z", "patchy"])
    frame.loc[16, "patchy"] = np.nan
    labels = {
        "group": rng.choice(list("abc"), n),
        "ill": rng.integers(2, size=n),
        "person": [f"p{each}" for each in serial],
    }
    return frame.assign(serial=serial, site=[f"site-{each % 3 + 1}" for each in serial], **labels)


def mean(members, variable="x", where=None, **options):
    return members.run("summary", variables=[variable], where=where, **options)


def exact(result):
    assert (result.approximate, result.trimmed, result.noise) == ([], False, None)
    return result


def noisy(result, frame=None):
    """With the people behind a mean, it also holds that the mean is not theirs."""
    assert result.approximate == ["counts", "estimates"] and result.trimmed and result.noise >= 3
    if frame is not None:
        (row,) = result.rows
        assert row.mean != pytest.approx(frame[row.variable].mean(), rel=1e-9)
    return result


def refusal(function, *arguments, **options):
    with pytest.raises(smpc.Refused) as caught:
        function(*arguments, **options)
    return caught.value


def leverages_and_rank(columns):
    """Of a matrix with a row for each person."""
    left, sizes, _ = np.linalg.svd(np.asarray(columns, float), full_matrices=False)
    return (left[:, sizes > 1e-7] ** 2).sum(axis=1), int((sizes > 1e-7).sum())


class PlainHistory:
    """One variable's sets, under the default policy. The bounds are 1/4 and 1/2, less 1/32 of each."""

    def __init__(self, sites, persons=None):
        """Both are by row. By default each person has one."""
        self.sites, self.columns = np.asarray(sites), np.zeros((len(sites), 0))
        self.persons = np.arange(len(sites)) if persons is None else persons

    def margin(self, *sets):
        """How far the matrix with these sets is within its nearest bound. It is negative beyond one."""
        columns = np.column_stack([self.columns, *sets])
        leverages, rank = leverages_and_rank(columns)
        margins = [31 / 128 - np.bincount(self.persons, leverages).max()]
        for site in np.unique(self.sites):
            leverages, own_rank = leverages_and_rank(columns[self.sites != site])
            highest = np.bincount(self.persons[self.sites != site], leverages).max()
            margins.append(31 / 64 - highest if own_rank == rank else -1)
        return min(margins)

    def record(self, *sets):
        self.columns = np.column_stack([self.columns, *sets])
