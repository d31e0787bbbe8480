"""The JSON that the gateway's own calls return."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from protocols import limits
from protocols.document import Document
from protocols.job.report import Grid

State = Literal["queued", "running", "done", "failed", "cancelled"]
_Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=limits.STUDY_NAME_CHARACTERS)]


def now_in_iso() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


class _Described(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Problem(_Described):
    """An error, as in RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    rule: str | None = None
    earlier_jobs: list[str] = []
    job: str | None = None
    suspects: list[str] = []
    evidence: dict[str, str] = {}


class JobSummary(_Described):
    id: str
    status: State
    started: str
    """When the gateway took the request, in ISO 8601."""
    seconds: float | None = None
    request: dict[str, Any]
    approximate: list[str] = []
    """As in its result."""
    error: Problem | None = None


class JobStatus(JobSummary):
    progress: str | None = None
    result: dict[str, Any] | None = None


class JobList(_Described):
    jobs: list[JobSummary]
    """The newest first."""
    more: bool
    """Whether there are older ones. Ask for them with `before`."""


class Presentation(_Described):
    """A result as people read it, and what can be made of it."""

    title: str
    parts: Sequence[Grid | str]
    """Tables of formatted cells, and notes."""
    text: str
    approximation: str | None
    """For an approximate result, the note among its parts that says so. A journal's has only its start."""
    tables: list[str]
    """The main one first."""
    plots: list[str]
    chart: dict[str, Any] | None
    """The labels and numbers of the main plot, if it is of curves or one forest."""


class AnalysisForm(_Described):
    name: str
    title: str
    topic: str
    """A heading to list it under."""
    positional: list[str]
    """The fields that Python and R take without their names."""
    request: dict[str, Any]
    """The request's JSON Schema."""
    examples: list[dict[str, Any]]
    """Requests that run on the demo's data."""


class StudyEntry(Document):
    model_config = ConfigDict(extra="ignore")  # so that a study can be sent back as it came

    name: _Name
    request: dict[str, Any]
    job: str | None = None
    """The latest that ran it."""


class StudyContent(Document):
    model_config = ConfigDict(extra="ignore")

    title: _Name
    requests: list[StudyEntry] = Field(max_length=limits.STUDY_REQUESTS)


class KeptStudy(BaseModel):
    id: str
    title: str
    changed: str
    codes: dict[str, str]
    """By a digest of each version that was submitted."""
    requests: list[StudyEntry]


class StudySummary(_Described):
    id: str
    title: str
    changed: str
    size: int
    """The number of requests."""
    code: str | None
    """By which custodians know it, once it has been submitted as it now stands."""
    earlier_codes: list[str]
    """Of other versions that were submitted."""
    running: int | None
    """While it runs, the position of the latest request to start, from 0."""


class StudyEntryStatus(StudyEntry):
    status: State | None = None
    """Of its job."""
    approximate: list[str] = Field(default_factory=list)
    error: Problem | None = None


class StudyStatus(StudySummary):
    requests: list[StudyEntryStatus]
    interruption: str | None
    """Why its last run could not go on."""
