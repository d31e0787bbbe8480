"""Several requests that are run, and reported, together."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pydantic import Field

from parties.files import read_text
from protocols import limits
from protocols.document import Document
from protocols.errors import InvalidRequest, SmpcError, suggest
from protocols.formula.definitions import Definitions
from protocols.job.report import Report
from protocols.runtime.orders import read_json
from smpc import combined, exports
from smpc._overlap import Runnable, overlapping, shared_timeout
from smpc._results import FilePath, Result
from smpc.exports import delimited, hypertext, methods, sections

FORMATS = tuple(name for name in exports.MEDIA_TYPES if name not in exports.IMAGES)
_FOLDER_FORMATS = ("html", "docx", "tex", "xlsx", "md")
_Checked = TypeVar("_Checked")


class _Runner(Protocol):
    timeout: float

    def prepare(self, request: Mapping[str, Any], *, timeout: float) -> Runnable: ...


class Study(Mapping[str, Result]):
    """Results by name. Looking up a request that has none raises the error that it met."""

    def __init__(
        self,
        title: str,
        outcomes: Mapping[str, Result | SmpcError],
        requests: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self.title = title
        self.errors = {name: each for name, each in outcomes.items() if isinstance(each, SmpcError)}
        self._results = {name: each for name, each in outcomes.items() if isinstance(each, Result)}
        if not outcomes or len(self.errors) + len(self._results) < len(outcomes):
            raise InvalidRequest('A study takes a title and results by name, such as {"Baseline": result}.')
        self._sections = [self._section(name, each, requests or {}) for name, each in outcomes.items()]

    def _section(self, name: str, outcome: Result | SmpcError, requests: Mapping[str, Any]) -> sections.Section:
        if isinstance(outcome, Result):
            return sections.Section(name, outcome.request, outcome)
        conflicts = [f"“{other}”" for other, result in self._results.items() if result.job in outcome.earlier_jobs]
        return sections.Section(name, requests.get(name, {}), outcome, conflicts)

    def __getitem__(self, name: str) -> Result:
        if name in self.errors:
            raise self.errors[name]
        return self._results[name]

    def __contains__(self, name: object) -> bool:
        return name in self._results

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def tally(self) -> str:
        """A sentence that names each request with no result."""
        return sections.tally(self._sections)

    @property
    def methods(self) -> str:
        """The report's paragraphs on what was run, and which numbers are approximate."""
        return "\n\n".join(methods.paragraphs(self._sections))

    def to_dict(self) -> dict[str, Any]:
        """For each name, the request, and its `result` or its `error`."""
        outcomes = {name: {"result": each.to_dict()} for name, each in self.items()}
        outcomes |= {name: {"error": each.to_problem()} for name, each in self.errors.items()}
        listed = {each.name: {"request": each.request, **outcomes[str(each.name)]} for each in self._sections}
        return {"title": self.title, "analyses": listed}

    def export(self, format: str) -> bytes:
        """The bytes of a file: docx, html, tex, xlsx, csv, md, json or txt."""
        match format := exports.known_format(format, FORMATS):
            case "json":
                return sections.as_json(self.to_dict())
            case "csv":
                return delimited.as_csv(delimited.stacked(self._sections))
        return exports.document(format, self.title, self._sections)

    def save(self, path: FilePath) -> None:
        """Writes the format that the extension names. With none, a folder of reports, tables, plots and receipts."""
        if not _is_folder(path := Path(path)):
            return exports.write(path, self.export(exports.format_of(path, FORMATS)))
        reports = prepare_to_save(path)
        for number, section in enumerate(self._sections, 1):
            if result := self._results.get(str(section.name)):
                stem = f"{number:02}-" + re.sub(r"\W+", "-", str(section.name).lower())[:40].strip("-")
                exports.write(path / f"{stem}.receipt.json", sections.as_json(result.receipt()))
                for table in filter(result.records, result.tables):
                    result.save(path / f"{stem}.{table}.csv", table=table)
                for plot in result.plots:
                    for format in exports.IMAGES:
                        result.save(path / f"{stem}.{plot}.{format}", plot=plot)
        for report in reports:
            self.save(report)
        return None

    def __repr__(self) -> str:
        return self.export("txt").decode().rstrip()

    def _repr_html_(self) -> str:
        reports = (Report(f"{each.name}: {each.report().title}", each.report().parts) for each in self._sections)
        return hypertext.for_notebook(Report(self.title, [self.tally]), *reports)


def _is_folder(path: Path) -> bool:
    return not path.suffix or os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises on a bad name)


def prepare_to_save(path: Path) -> list[Path]:
    """Checks the format, or makes the folder. Returns the reports that would be written."""
    if not _is_folder(path):
        exports.format_of(path, FORMATS)
        return [path]
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidRequest(f"Cannot make the folder {path}: {error.strerror}. Choose another.") from None
    return [path / f"report.{format}" for format in _FOLDER_FORMATS]


class _StudyFile(Document):
    title: str = "Study"
    defaults: dict[str, Any] = Field(default_factory=dict)
    """Fields for every request that takes them and does not set them."""
    define: Definitions = Field(default_factory=dict)
    """Variables for every request that names them. A request's own definition of a name comes first."""
    analyses: dict[str, dict[str, Any]] | list[dict[str, Any]] = Field(min_length=1, max_length=limits.STUDY_REQUESTS)


def read_requests(path: Path) -> Any:
    """The content of a TOML or JSON file."""
    text = read_text(path, "file")
    if path.suffix.lower() != ".toml":
        return read_json(text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequest(f"{path} is not valid TOML: {error}.") from None


def is_study(content: Any) -> bool:
    return isinstance(content, list) or (isinstance(content, Mapping) and "analyses" in content)


@dataclasses.dataclass(frozen=True)
class StudyPlan:
    title: str
    requests: Mapping[str, Mapping[str, Any]]

    @classmethod
    def read(cls, source: FilePath | Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> StudyPlan:
        content = read_requests(Path(source)) if isinstance(source, str | os.PathLike) else source
        if isinstance(content, Mapping) and "analysis" in content:
            content = [content]
        file = _StudyFile.parse(content if isinstance(content, Mapping) else {"analyses": content}, "The study")
        named = file.analyses
        if isinstance(named, list):
            named = {f"{each.get('analysis', 'request')} {number}": each for number, each in enumerate(named, 1)}
        taken = {name: _fields_of(request) for name, request in named.items()}
        known = {key for fields in taken.values() for key in fields}
        for key in file.defaults.keys() - known if all(taken.values()) else ():
            raise InvalidRequest(f"No analysis of the study takes the default {key[:100]!r}. {suggest(key, known)}")
        shared = {name: {key: file.defaults[key] for key in file.defaults if key in taken[name]} for name in named}
        define = file.model_dump(include={"define"}, exclude_none=True)["define"]
        return cls(file.title, {name: _defining(shared[name] | request, define) for name, request in named.items()})

    def checked(self, check: Callable[[Mapping[str, Any]], _Checked]) -> dict[str, _Checked]:
        """Names every malformed request, so that a slip in the last does not show only when the others have run."""
        passed, faults = {}, []
        for name, request in self.requests.items():
            try:
                passed[name] = check(request)
            except InvalidRequest as error:
                faults.append(f"{name}: {error}")
        if faults:
            raise InvalidRequest("\n".join(["Nothing was run.", *faults]))
        return passed

    def run(self, consortium: _Runner) -> Iterator[tuple[str, Result | SmpcError]]:
        jobs = self.checked(functools.partial(consortium.prepare, timeout=shared_timeout(consortium.timeout)))
        return zip(jobs, overlapping(jobs.values()), strict=True)


def _defining(request: dict[str, Any], define: Mapping[str, Any]) -> dict[str, Any]:
    """With only the definitions that it names, so that a new one makes no earlier request a different one."""
    if not isinstance(used := request.get("define") or {}, Mapping):
        return request
    while True:
        text = "\n".join(_texts([request, used]))
        named = (name for name in define if re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", text))
        if not (new := {name: define[name] for name in named if name not in used}):
            return request | ({"define": used} if used else {})
        used = {**used, **new}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value:
            yield from _texts([each, value[each]] if isinstance(value, Mapping) else each)


def _fields_of(request: Mapping[str, Any]) -> Sequence[str]:
    name = request.get("analysis")
    return list(combined.analysis_type(name).request_type.model_fields) if name in combined.NAMES else []
