"""What an analyst has in hand, without daemons or subprocesses."""

import contextlib
import io
from concurrent.futures import wait
from typing import NamedTuple

import numpy as np

import smpc
from parties import founding
from smpc import cli, demo_data
from smpc.combined import plan_combination
from tests.support import cohort, linkage
from tests.support.memory import MemoryConsortium

MARKUP, FORMULA, MATHS = "<r><script>alert(1)</script> | *a* [b](c)</r>", "=SUM(A1:A9)", r"$\frac{x$ and $5"
LONG = "A very long label about the histological subtype of the tumour, not otherwise specified, first variant"
ODD_LEVELS = [MATHS, FORMULA, MARKUP, "_müde", LONG, "rare", "nobody"]


class InMemory(smpc.Consortium):
    """`memory.openings` lists what the last request opened."""

    def __init__(self, study, policy=None, memory=None):
        self.memory = memory or MemoryConsortium(study, policy)
        folder = self.memory.folder
        super().__init__(folder / founding.MANIFEST_NAME, founding.key_path(folder, "analyst"), None, 60)

    def _job(self, request, timeout):
        job = super()._job(request, timeout)
        job.run, job.await_record = lambda: self.run(request), lambda work: wait([work])
        return job

    def run(self, request, timeout=None):
        if combination := plan_combination(request, self.definition.codebook):
            return smpc.Result.combining(
                combination, {name: self.run(own) for name, own in combination.requests.items()}
            )
        analyst_job, reply = self.memory.ask(request)
        return smpc.Result(*analyst_job.receive(reply), self.definition)


def demo_study(folder):
    return cohort.Study(None, {}, *demo_data.write(folder))


def linked(folder, **settings):
    return InMemory(None, memory=linkage.consortium(folder, linkage.generate(400), linkage=settings))


def awkward_study(folder):
    """`odd` has labels that look like code, a level of two people, and an empty one. `twin` is aliased with `age`."""
    frame = cohort.generate(sizes=(300, 200, 150))
    frame["odd"] = np.random.default_rng(1).choice(ODD_LEVELS[:5], len(frame))
    frame.loc[[3, 400], "odd"] = "rare"
    frame = frame.assign(days=(2 * frame.years).round().astype(int), twin=2 * frame.age, one=1)
    more = {"odd": cohort.category(*ODD_LEVELS), "days": cohort.number(0, 60, 0) | {"unit": "days"}}
    return cohort.deal(folder, frame, cohort.VARIABLES | more | dict.fromkeys(("twin", "one"), cohort.number(0, 200)))


class Done(NamedTuple):
    code: int
    out: str
    err: str


def call(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        code = cli.call(list(map(str, words)))
    return Done(code, out.getvalue(), err.getvalue())
