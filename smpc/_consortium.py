"""The analyst's handle on a consortium."""

from __future__ import annotations

import contextlib
import inspect
import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from parties.endpoints import EDITION
from parties.files import CODEBOOK_NAME
from parties.http_client import HttpClient
from parties.member_files import MemberFiles
from protocols import limits
from protocols.consortium.identity import Identity
from protocols.consortium.messages import JOB_PATTERN, Signed
from protocols.errors import InvalidRequest, SmpcError, Unavailable
from protocols.runtime.analyst import AnalystJob, receive_stored
from protocols.runtime.orders import ConsortiumDefinition
from smpc import combined
from smpc._current_edition import AnalystAccess, CurrentEdition
from smpc._progress import showing
from smpc._results import FilePath, Result, receipt_under
from smpc.combined.combination import Combination, combined_job

if TYPE_CHECKING:
    from smpc._approval import SubmittedStudy
    from smpc._explanation import Explanation
    from smpc._status import Status
    from smpc._study import Study

_POLL_SECONDS = 0.05


class Job:
    """A request that has been checked. `progress` and `cancel` may be called from another thread."""

    def __init__(self, plan: Callable[[AnalystAccess], AnalystJob], edition: CurrentEdition) -> None:
        self._plan, self._edition, self._access = plan, edition, edition.access
        self.analyst_job = plan(self._access)
        self.id, self._postponed = self.analyst_job.job, False

    def run(self) -> Result:
        """Sends the request and waits for the result. A second call gets the first one's outcome."""
        try:
            return self._edition.attempt(self._submit, self.analyst_job.timeout)
        except Unavailable as error:
            error.job = self.id
            raise
        except KeyboardInterrupt:
            self.cancel()
            raise

    def _plan_anew(self, access: AnalystAccess) -> None:
        """The job keeps its id, so that it runs at most once."""
        self._access, self.analyst_job = access, self._plan(access)
        self.analyst_job.job = self.id

    def _submit(self, access: AnalystAccess) -> Result:
        if self._postponed or access is not self._access:
            with contextlib.suppress(InvalidRequest):  # no party knows the job
                return _fetch(self._edition, access, self.id, self.analyst_job.timeout)
            self._plan_anew(access)
        try:
            reply = access.client.submit(self.analyst_job.order(time.time()), self.analyst_job.timeout)
        except Unavailable as error:
            self._postponed = error.rule == EDITION
            raise
        return Result(*self.analyst_job.receive(reply), access.definition)

    def queue(self, days: float = 7) -> str:
        """Leaves the request with a party, which runs it once its sites are ready. Returns the id to `fetch` it by."""
        if not 0 < days <= limits.QUEUE_DAYS:
            raise InvalidRequest(f"A job can wait for more than 0 and at most {limits.QUEUE_DAYS} days.")
        self._edition.catch_up()
        if (access := self._edition.access) is not self._access:
            self._plan_anew(access)
        access.client.queue(self.analyst_job.order(time.time(), days * 86_400))
        return self.id

    def await_record(self, work: Future[Any]) -> None:
        """Returns when the job can no longer change a later one's answer. `work` is its `run`, in another thread."""
        while not (work.done() or self._edition.access.client.is_recorded(self.id)):
            wait([work], _POLL_SECONDS)

    def progress(self) -> str:
        """What a running job is doing, in a few words."""
        return self._edition.access.client.progress(self.id)

    def cancel(self) -> None:
        self._edition.access.client.cancel(self.id)


def _fetch(edition: CurrentEdition, access: AnalystAccess, job: str, timeout: float) -> Result:
    definition = edition.definition_of(reply := access.client.fetch(job, timeout))
    return Result(*receive_stored(access.identity, definition, job, reply), definition)


class CombinedJob:
    """The ordinary jobs that a combined request stands for, run one after another."""

    def __init__(self, combination: Combination[Any], jobs: Mapping[str, Job]) -> None:
        self._combination, self.jobs = combination, jobs
        self._running, self._cancelled = next(iter(jobs)), False
        self.id = combined_job(job.id for job in jobs.values())

    def run(self) -> Result:
        results = {}
        for name, job in self.jobs.items():
            self._running = name
            if self._cancelled:
                raise Unavailable("The job was cancelled. Run the request again if you still want it.")
            try:
                results[name] = job.run()
            except SmpcError as error:
                error.args = (f"{error} (In the request “{name}”.)",)
                raise
        return Result.combining(self._combination, results)

    def queue(self, days: float) -> str:
        raise InvalidRequest(
            f"{self._combination.request.analysis} is several requests that run in order, so it cannot wait in the "
            "queue. Run it when all sites are online."
        )

    def await_record(self, work: Future[Any]) -> None:
        wait([work])

    def progress(self) -> str:
        return f"Request {list(self.jobs).index(self._running) + 1} of {len(self.jobs)}: {self._running}"

    def cancel(self) -> None:
        self._cancelled = True
        self.jobs[self._running].cancel()


class Consortium:
    """Runs analyses. Each is a method, such as `summary`, `table` or `glm`, which takes its request's fields."""

    def __init__(
        self, manifest: Path, identity: Path, codebook: Path | None, timeout: float, proxy: str | None = None
    ) -> None:
        files = MemberFiles((identity,), manifest, codebook or manifest.with_name(CODEBOOK_NAME), proxy)
        self._edition, self._closed = CurrentEdition(files), False
        self.timeout = timeout
        """Seconds after which a job ends with `Unavailable`."""

    @property
    def _definition(self) -> ConsortiumDefinition:
        return self._edition.access.definition

    @property
    def _identity(self) -> Identity:
        return self._edition.access.identity

    @property
    def _open_edition(self) -> CurrentEdition:
        if self._closed:
            raise Unavailable("This consortium has been closed. Open it again with smpc.local or smpc.connect.")
        return self._edition

    @property
    def definition(self) -> ConsortiumDefinition:
        """The manifest and the codebook."""
        return self._definition

    @property
    def analyst(self) -> str:
        return self._identity.name

    @property
    def sites(self) -> list[str]:
        return list(self._definition.manifest.site_names)

    @property
    def variables(self) -> dict[str, dict[str, Any]]:
        """The codebook."""
        return {name: each.model_dump(exclude_none=True) for name, each in self._definition.codebook.variables.items()}

    def prepare(self, request: Mapping[str, Any], *, timeout: float | None = None) -> Job | CombinedJob:
        """Checks a request, and does not send it yet."""
        return self._open_edition.attempt(lambda _: self._prepare(request, timeout))

    def _prepare(self, request: Mapping[str, Any], timeout: float | None) -> Job | CombinedJob:
        if combination := combined.plan_combination(request, self._definition.codebook):
            return CombinedJob(
                combination, {name: self._job(own, timeout) for name, own in combination.requests.items()}
            )
        return self._job(request, timeout)

    def _job(self, request: Mapping[str, Any], timeout: float | None) -> Job:
        seconds = self.timeout if timeout is None else timeout
        return Job(lambda access: AnalystJob(access.identity, access.definition, request, seconds), self._open_edition)

    @property
    def http_client(self) -> HttpClient:
        return self._open_edition.access.client

    def fetch(self, job: str) -> Result:
        """The result of one of this analyst's jobs, as the parties have stored it. Nothing runs again."""
        job = _job_id(job)
        return self._open_edition.attempt(lambda access: _fetch(self._edition, access, job, self.timeout), self.timeout)

    def run(self, request: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        """Runs a request, given as the JSON that the gateway takes."""
        job = self.prepare(request, timeout=timeout)
        with showing(job.progress):
            return job.run()

    def queue(self, request: Mapping[str, Any], *, days: float = 7) -> str:
        """Has a request run once its sites are back, within so many days. Returns the job's id, for `fetch`."""
        return self.prepare(request).queue(days)

    def cancel(self, job: str) -> None:
        """Takes a job out of the queue, or stops one that is running."""
        from smpc._status import ask_parties

        self._open_edition.catch_up()
        job, client = _job_id(job), self.http_client
        ask_parties(self._definition.manifest, lambda party: client.cancel_at(party, job))

    def run_study(self, plan: FilePath | Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Study:
        """Checks all the requests of a study file, or of its content, and runs each. A refusal stops only its own."""
        from smpc._study import Study, StudyPlan

        read = StudyPlan.read(plan)
        return Study(read.title, dict(read.run(self)), read.requests)

    def submit_study(self, plan: FilePath | Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> SubmittedStudy:
        """Asks every custodian to approve exact answers to a study's requests. Nothing runs."""
        from smpc._approval import submit_study

        self._open_edition.catch_up()
        return submit_study(self._signed_study(plan), self._definition.manifest, self.http_client)

    def _signed_study(self, plan: FilePath | Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Signed:
        from smpc._approval import sign_study
        from smpc._study import StudyPlan

        read = StudyPlan.read(plan)
        requests = {}
        for name, prepared in read.checked(self.prepare).items():
            jobs = prepared.jobs.values() if isinstance(prepared, CombinedJob) else [prepared]
            for at, job in enumerate(jobs, 1):
                requests[name + f" ({at} of {len(jobs)})" * (len(jobs) > 1)] = job.analyst_job.request_text
        return sign_study(self._identity, self._definition.manifest, read.title, requests)

    def studies(self) -> list[SubmittedStudy]:
        """The studies that this analyst has submitted, the newest first, with each custodian's decision."""
        from smpc._approval import list_studies

        self._open_edition.catch_up()
        return list_studies(self._definition.manifest, self.http_client)

    def explain(self, request: Mapping[str, Any]) -> Explanation:
        """Who would learn what from a request, under this manifest's policy. Nothing is sent."""
        from smpc._explanation import explain

        return explain(request, self._definition)

    def restore(self, receipt: Mapping[str, Any] | FilePath) -> Result:
        """The result that a receipt of this consortium proves. Nothing is sent."""
        return receipt_under(receipt, self._definition.manifest, "this one")

    def status(self) -> Status:
        """Who is online, whether analyses can run, and what is left of this analyst's budgets."""
        from smpc._status import take_roll

        self._open_edition.catch_up()
        return take_roll(self._edition.files, self._definition.manifest, self.http_client)

    def jobs(self, last: int = 20) -> list[dict[str, str]]:
        """This analyst's latest jobs, the newest first: `job`, `started`, `analysis` and `outcome`."""
        from smpc._job_list import list_jobs

        self._open_edition.catch_up()
        return list_jobs(self._definition.manifest, self.http_client, last)

    def __getattr__(self, name: str) -> Callable[..., Result]:
        if name not in combined.NAMES:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}", name=name, obj=self)
        return _as_method(self, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *combined.NAMES]

    def __repr__(self) -> str:
        manifest = self._definition.manifest
        return f"<{manifest.name}: {len(manifest.sites)} sites, {len(manifest.parties)} parties>"

    def close(self) -> None:
        self._closed = True
        self._edition.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _job_id(job: str) -> str:
    if not re.fullmatch(JOB_PATTERN, job):
        raise InvalidRequest("A job's id is 32 hexadecimal digits, as in a result's `job`.")
    return job


def _as_method(consortium: Consortium, name: str) -> Callable[..., Result]:
    """An analysis as a function, with the signature and help of its request model."""
    model = combined.analysis_type(name).request_type
    fields = {key: model.model_fields[key] for key in (*model.positional, *model.model_fields) if key != "analysis"}

    def method(*values: Any, **named: Any) -> Result:
        positional = dict(zip(model.positional, values, strict=False))
        if len(values) > len(positional) or positional.keys() & named.keys():
            raise InvalidRequest(f"{name} takes {' and '.join(model.positional)} by position, and the rest by name.")
        return consortium.run({**positional, **named, "analysis": name})

    parameters = [
        inspect.Parameter(
            key,
            inspect.Parameter.POSITIONAL_OR_KEYWORD if key in model.positional else inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if field.is_required() else field.default,
        )
        for key, field in fields.items()
    ]
    method.__name__ = method.__qualname__ = name
    method.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    described = (f"{key}: {field.description}" for key, field in fields.items() if field.description)
    method.__doc__ = "\n".join([inspect.getdoc(model) or "", "", *described])
    return method


def connect(
    manifest: FilePath,
    identity: FilePath,
    *,
    codebook: FilePath | None = None,
    timeout: float = limits.DEFAULT_TIMEOUT_SECONDS,
    proxy: str | None = None,
) -> Consortium:
    """A running consortium, from its manifest and the analyst's key file.

    The codebook is by default `codebook.toml` beside the manifest, and the proxy by default HTTPS_PROXY.
    """
    return Consortium(Path(manifest), Path(identity), Path(codebook) if codebook else None, timeout, proxy)
