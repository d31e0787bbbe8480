"""The analyst's commands, other than those generated for each analysis."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import smpc
from protocols.errors import InvalidRequest, SmpcError, Unavailable
from smpc.cli.common import AsJson, Connection, columns, exit_code, say, spread
from smpc.cli.outputs import Outputs, check_paths, errors_as_json, writing

if TYPE_CHECKING:
    from smpc._study import StudyPlan

app = typer.Typer()

RequestFile = Annotated[Path, typer.Argument(help="A JSON or TOML file, or - for JSON on standard input.")]
# Taken only to say that they belong after --local.
Stray = Annotated[list[Path] | None, typer.Argument(hidden=True)]


def read_file(path: Path, stray: Sequence[Path] | None = None) -> Any:
    from protocols.runtime.orders import read_json
    from smpc._study import read_requests

    if stray:
        raise InvalidRequest("Give --local before the data files, and the file of requests before that.")
    return read_json(sys.stdin.buffer.read()) if str(path) == "-" else read_requests(path)


def run_request(request: Any, connection: Connection, outputs: Outputs, inputs: Sequence[Path] = ()) -> None:
    with errors_as_json(outputs.as_json):
        outputs.check(
            request.get("analysis") if isinstance(request, Mapping) else None, [*inputs, *connection.inputs()]
        )
        with connection.open() as consortium:
            result = consortium.run(request)
    outputs.deliver(result)


def explain_request(request: Any, connection: Connection, as_json: bool) -> None:
    from smpc._explanation import explain

    with errors_as_json(as_json):
        explanation = explain(request, connection.definition())
    print(json.dumps(explanation.to_dict(), indent=2) if as_json else explanation)


@app.command()
@spread
def run(request: RequestFile, connection: Connection, outputs: Outputs, stray: Stray = None) -> None:
    """Run the request in a file.

    For example, with {"analysis": "summary", "variables": ["age"]} in request.json:

    smpc run request.json --local north.csv harbour.csv hillside.csv
    """
    from smpc._study import is_study

    with errors_as_json(outputs.as_json):
        if is_study(content := read_file(request, stray)):
            raise InvalidRequest(f"{request} holds several requests. Run them with `smpc study`.")
    run_request(content, connection, outputs, [request])


@app.command()
@spread
def explain(request: RequestFile, connection: Connection, as_json: AsJson = False) -> None:
    """Tell who would learn what from a request or a study, and send nothing.

    smpc explain request.json
    smpc explain study.toml
    smpc explain glm "died ~ age + sex" binomial
    """
    from smpc._explanation import explain
    from smpc._study import StudyPlan, is_study

    with errors_as_json(as_json):
        content = read_file(request)
    if not is_study(content):
        return explain_request(content, connection, as_json)
    with errors_as_json(as_json):
        plan, definition = StudyPlan.read(content), connection.definition()
        explained = plan.checked(lambda each: explain(each, definition))
    if as_json:
        return print(json.dumps({name: each.to_dict() for name, each in explained.items()}, indent=2))
    return say("\n\n".join(f"== {name} ==\n{each}" for name, each in explained.items()))


@app.command()
@spread
def study(
    file: RequestFile,
    connection: Connection,
    output: Annotated[
        list[Path] | None,
        typer.Option(
            *("--output", "-o"),
            metavar="PATH",
            help="A .docx, .html, .tex, .xlsx, .csv, .md, .json or .txt file, or a folder for reports, tables, plots "
            "and receipts. Repeat for more. The default is the file's name with .html.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run every request in a file, and write the report.

    A refusal stops only its own request. The exit code is that of the first request with no result.

    smpc study study.toml --local example --output results
    """
    from smpc import _study
    from smpc.exports import sections

    targets = output or [Path("study.html") if str(file) == "-" else file.with_suffix(".html")]
    with errors_as_json(as_json):
        plan = _study.StudyPlan.read(read_file(file))
        reports = {path: _study.prepare_to_save(path) for path in targets}
        check_paths([each for path in targets for each in reports[path]], [file, *connection.inputs()])
        done = smpc.Study(plan.title, _outcomes(plan, connection), plan.requests)
    if done.errors:  # the earlier report may hold what this one lacks
        taken = [path for path in targets if any(each.is_file() for each in reports[path])]
        targets = [
            path.resolve().with_stem(f"{path.resolve().stem}-incomplete") if path in taken else path for path in targets
        ]
    with writing(targets, done.save, done.values()):
        print(sections.as_json(done.to_dict()).decode().rstrip() if as_json else done)
    print(f"Wrote {', '.join(map(str, targets))}.", file=sys.stderr)
    raise typer.Exit(next(map(exit_code, done.errors.values()), 0))


@app.command()
@spread
def submit(file: RequestFile, connection: Connection, as_json: AsJson = False) -> None:
    """Ask every custodian to approve exact answers to a study. Nothing runs.

    `smpc studies` shows their decisions. Once all have approved, run it with `smpc study`.
    """
    with errors_as_json(as_json):
        content = read_file(file)
        with connection.open() as consortium:
            submitted = consortium.submit_study(content if isinstance(content, dict | list) else {})
    print(json.dumps(submitted.to_dict(), indent=2) if as_json else submitted)


@app.command()
@spread
def studies(connection: Connection, as_json: AsJson = False) -> None:
    """List the studies that you have submitted, with each custodian's decision."""
    with errors_as_json(as_json), connection.open() as consortium:
        found = consortium.studies()
    if as_json:
        return print(json.dumps([each.to_dict() for each in found], indent=2))
    return say("\n\n".join(map(repr, found)) or "The parties have no study of yours. Submit one with `smpc submit`.")


def _outcomes(plan: StudyPlan, connection: Connection) -> dict[str, smpc.Result | SmpcError]:
    """After an interrupt, what has run is still reported."""
    from smpc._overlap import INTERRUPTED

    outcomes: dict[str, smpc.Result | SmpcError] = {}
    with connection.open() as consortium:
        try:
            for name, outcome in plan.run(consortium):
                outcomes[name] = outcome
                state = outcome.title.lower() if isinstance(outcome, SmpcError) else "done"
                state += ", approximate" * (not isinstance(outcome, SmpcError) and bool(outcome.approximate))
                say(f"[{len(outcomes)}/{len(plan.requests)}] {name}: {state}", file=sys.stderr)
        except KeyboardInterrupt:
            if not outcomes:
                raise
    return {name: outcomes.get(name, Unavailable(INTERRUPTED)) for name in plan.requests}


@app.command()
@spread
def fetch(
    job: Annotated[str, typer.Argument(help="The id of one of your jobs.")], connection: Connection, outputs: Outputs
) -> None:
    """Get the stored result of an earlier job, without running it again."""
    with errors_as_json(outputs.as_json):
        outputs.check(None, connection.inputs())
        with connection.open() as consortium:
            result = consortium.fetch(job)
    outputs.deliver(result)


@app.command()
@spread
def show(receipt_file: Annotated[Path, typer.Argument(metavar="RECEIPT")], outputs: Outputs) -> None:
    """Print, plot or export the result in a receipt, with no consortium.

    To check whose signatures it bears, use `smpc audit receipt`.
    """
    with errors_as_json(outputs.as_json):
        result = smpc.Result.from_receipt(receipt_file)
        outputs.check(result.analysis, [receipt_file])
    outputs.deliver(result)


@app.command()
@spread
def variables(connection: Connection, as_json: AsJson = False) -> None:
    """List the codebook's variables."""
    with errors_as_json(as_json):
        codebook = connection.known_codebook() or connection.definition().codebook
    entries = {name: each.model_dump(mode="json", exclude_none=True) for name, each in codebook.variables.items()}
    if as_json:
        return print(json.dumps(entries, indent=2))
    rows = [[name, each["type"], each.get("label", ""), _values(each)] for name, each in entries.items()]
    return say(*columns([["Variable", "Type", "Label", "Values"], *rows]))


def _values(entry: Mapping[str, Any]) -> str:
    if levels := entry.get("levels"):
        return ", ".join(levels[:12]) + f", … ({len(levels):,} levels)" * (len(levels) > 12)
    low, high = (str(entry.get(end, "…")).removesuffix(".0") for end in ("min", "max"))
    span = "0, 1" if entry["type"] == "flag" else f"{low} to {high}" * (low != "…" or high != "…")
    step = f"in steps of {10 ** -entry['decimals']:g}" if "decimals" in entry else ""
    return ", ".join(filter(None, [f"{span} {entry.get('unit', '')}".strip(), step]))
