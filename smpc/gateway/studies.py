"""The studies that an analyst gathers in the gateway: keeps them, submits them, runs them, and reports them."""

from __future__ import annotations

import asyncio
import hashlib
import json
import secrets
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pydantic_core
from starlette.exceptions import HTTPException

from protocols.errors import InvalidRequest, SmpcError, Unavailable, from_problem
from smpc._approval import SubmittedStudy
from smpc._consortium import Consortium
from smpc._local import LocalConsortium
from smpc._overlap import AT_ONCE, shared_timeout
from smpc._results import Result
from smpc._study import Study, StudyPlan
from smpc.gateway.archive import Archive
from smpc.gateway.documents import (
    JobStatus,
    KeptStudy,
    StudyContent,
    StudyEntryStatus,
    StudyStatus,
    StudySummary,
    now_in_iso,
)
from smpc.gateway.jobs import GatewayJobs


@dataclass
class _Run:
    position: int = 0
    jobs: list[str] = field(default_factory=list)
    task: asyncio.Task[None] = field(init=False)


class GatewayStudies:
    """To be used from the event loop."""

    def __init__(self, consortium: Consortium, archive: Archive, jobs: GatewayJobs) -> None:
        self._consortium, self._archive, self._jobs = consortium, archive, jobs
        self._runs: dict[str, _Run] = {}
        self._interruptions: dict[str, str] = {}

    def _kept(self, study: str) -> KeptStudy:
        if (kept := self._archive.study(study)) is None:
            raise HTTPException(404, "The gateway has no such study. It may have been deleted.")
        return kept

    def _at_rest(self, study: str) -> KeptStudy:
        if study in self._runs:
            raise HTTPException(409, "The study is running. Wait for it to end, or stop it.")
        return self._kept(study)

    def _summary(self, kept: KeptStudy) -> StudySummary:
        code, run = kept.codes.get(_digest(kept)), self._runs.get(kept.id)
        return StudySummary(
            id=kept.id,
            title=kept.title,
            changed=kept.changed,
            size=len(kept.requests),
            code=code,
            earlier_codes=[each for each in kept.codes.values() if each != code],
            running=run.position if run else None,
        )

    def latest(self) -> list[StudySummary]:
        return [self._summary(self._kept(study)) for study in self._archive.study_ids()]

    def status(self, study: str) -> StudyStatus:
        kept, entries = self._kept(study), []
        for each in kept.requests:
            job = self._jobs.summary(each.job)
            outcome = job.model_dump(include={"status", "approximate", "error"}) | {"job": job.id} if job else {}
            entries.append(StudyEntryStatus(name=each.name, request=each.request, **outcome))
        return StudyStatus(**dict(self._summary(kept)), requests=entries, interruption=self._interruptions.get(study))

    def file(self, study: str) -> dict[str, Any]:
        """The content of a study file."""
        if not (kept := self._kept(study)).requests:
            raise InvalidRequest("The study has no requests yet. Add one.")
        return {"title": kept.title, "analyses": {each.name: each.request for each in kept.requests}}

    async def create(self, given: Any) -> StudyStatus:
        """From what `replace` takes, or from the content of a study file."""
        if not isinstance(given, dict | list):  # text would be taken for a file's name
            raise InvalidRequest("A study is an object with a `title` and `analyses`, or a list of requests.")
        if isinstance(given, dict) and given.keys() <= StudyContent.model_fields.keys():
            given = {"requests": []} | given
        else:
            plan = StudyPlan.read(pydantic_core.to_jsonable_python(given))  # TOML has dates
            given = {"title": plan.title, "requests": [{"name": n, "request": r} for n, r in plan.requests.items()]}
        content = await self._checked(given, [])
        return self._keep(KeptStudy(id=secrets.token_hex(8), title="", changed="", codes={}, requests=[]), content)

    async def replace(self, study: str, given: Any) -> StudyStatus:
        content = await self._checked(given, [each.request for each in self._at_rest(study).requests])
        return self._keep(self._at_rest(study), content)

    async def _checked(self, given: Any, kept: list[dict[str, Any]]) -> StudyContent:
        """Requests that are `kept` pass. Otherwise two that an amendment has spoilt could never be taken out."""
        content = StudyContent.parse(given, "The study")
        for name, count in Counter(each.name for each in content.requests).items():
            if count > 1:
                raise InvalidRequest(f"The study has {count} requests named {name!r}. Give each a name of its own.")
        new = {each.name: each.request for each in content.requests if each.request not in kept}
        await asyncio.to_thread(StudyPlan(content.title, new).checked, self._consortium.prepare)
        return content

    def _keep(self, old: KeptStudy, content: StudyContent) -> StudyStatus:
        """A request keeps only a job that ran it, so that no report shows a result under another's name."""
        entries = []
        for each in content.requests:
            job = self._jobs.summary(each.job)
            earlier = next((other.job for other in old.requests if other.request == each.request), None)
            entries.append(each.model_copy(update={"job": job.id if job and job.request == each.request else earlier}))
        changes = {"title": content.title, "requests": entries, "changed": now_in_iso()}
        self._archive.put_study(old.model_copy(update=changes))
        return self.status(old.id)

    async def forget(self, study: str) -> None:
        await self.stop(study)
        self._archive.forget_study(study)

    async def submit(self, study: str) -> SubmittedStudy:
        digest = _digest(self._kept(study))
        submitted = await asyncio.to_thread(self._consortium.submit_study, self.file(study))
        self._archive.put_codes(study, self._kept(study).codes | {digest: submitted.code})
        return submitted

    async def submission(self, study: str) -> SubmittedStudy:
        code = self._summary(self._kept(study)).code
        for each in await asyncio.to_thread(self._consortium.studies) if code else ():
            if each.code == code:
                return each
        raise HTTPException(404, "The study has not been submitted as it now stands, or that has expired. Submit it.")

    async def approve(self, study: str) -> None:
        if not isinstance(self._consortium, LocalConsortium):
            raise InvalidRequest("In a real consortium only the custodians approve. Submit the study to them.")
        file = self.file(study)
        await self.submit(study)
        await asyncio.to_thread(self._consortium.approve, file)

    async def start(self, study: str) -> asyncio.Future[Any]:
        """Returns the run's end. A study that is running already is not started again."""
        if study not in self._runs:
            await asyncio.to_thread(StudyPlan.read(self.file(study)).checked, self._consortium.prepare)
        if study not in self._runs:
            kept, run = self._kept(study), _Run()
            self._interruptions.pop(study, None)
            self._runs[study], run.task = run, asyncio.create_task(self._run(kept, run))
            run.task.add_done_callback(lambda _: self._runs.pop(study))
        return asyncio.ensure_future(asyncio.wait([self._runs[study].task]))

    async def _run(self, kept: KeptStudy, run: _Run) -> None:
        """In order, since which answers can be exact depends on those before. They overlap as in `smpc._overlap`."""
        endings: list[asyncio.Future[JobStatus]] = []
        try:
            for position, each in enumerate(kept.requests):
                if any(ending.done() and ending.result().status == "cancelled" for ending in endings):
                    break
                accepted, ending = self._jobs.start(each.request, shared_timeout(self._consortium.timeout))
                run.position, run.jobs, endings = position, [*run.jobs, accepted.id], [*endings, ending]
                self._archive.put_study_job(kept.id, position, accepted.id)
                await self._jobs.await_record(accepted.id)
                if len(endings) >= AT_ONCE:
                    await endings[-AT_ONCE]
        except SmpcError as error:
            self._interruptions[kept.id] = str(error)
        await asyncio.gather(*endings)

    async def stop(self, study: str) -> StudyStatus:
        if run := self._runs.get(study):
            run.task.cancel()
            await asyncio.wait([run.task])
            await asyncio.gather(*map(self._jobs.cancel, filter(self._jobs.summary, run.jobs[-AT_ONCE:])))
        return self.status(study)

    async def report(self, study: str) -> Study:
        """Of each request's latest job."""
        self._at_rest(study)
        status, outcomes = self.status(study), dict[str, Result | SmpcError]()
        if not any(each.job for each in status.requests):
            raise InvalidRequest("No request of the study has been run. Run it, and ask again.")
        for each in status.requests:
            if each.job and each.status == "done":
                outcomes[each.name] = await self._jobs.result(each.job)
            elif each.error:
                outcomes[each.name] = from_problem(each.error.model_dump())
            else:
                outcomes[each.name] = Unavailable("This request has not been run to its end. Run the study.")
        return Study(status.title, outcomes, {each.name: each.request for each in status.requests})


def _digest(kept: KeptStudy) -> str:
    """Of what a custodian would read."""
    asked = [kept.title, [(each.name, each.request) for each in kept.requests]]
    return hashlib.sha256(json.dumps(asked).encode()).hexdigest()
