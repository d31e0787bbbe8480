"""Commands that run the daemons, and the custodian's control of a site. All but `serve` work while it runs."""

from __future__ import annotations

import json
import sys
import textwrap
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from protocols.consortium.paillier_keys import DEFAULT_BITS
from protocols.errors import DataError, InvalidRequest
from smpc._printable import one_line
from smpc._progress import showing
from smpc.cli.common import printable, say

if TYPE_CHECKING:
    from parties.site.custody.decisions import Custody

site_app = typer.Typer(help="For a site's custodian.", no_args_is_help=True)
party_app = typer.Typer(help="For a compute party's operator.", no_args_is_help=True)

ConfigFile = Annotated[Path, typer.Argument(help="The daemon's configuration file.")]
Code = Annotated[str, typer.Argument(help="As `smpc site requests` shows it.")]


def _custody(config: Path) -> Custody:
    from parties.site.custody.decisions import Custody

    custody = Custody(config)
    if custody.fault:
        say(f"Warning: {custody.fault} The site cannot reload or start until that is put right.")
    return custody


def _utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def _wrapped(line: str) -> str:
    """What runs over is indented further, so that an analyst's text cannot pass for a line of the site's."""
    return textwrap.fill(line, 110, subsequent_indent=" " * (len(line) - len(line.lstrip()) + 4))


@party_app.command("serve")
def serve_party(config: ConfigFile) -> None:
    """Run a compute party."""
    from parties import daemon
    from parties.compute.server import serve

    daemon.run(serve, config)


@party_app.command()
def keygen(
    proposal: Annotated[Path, typer.Argument(help="A proposal for the Paillier scheme. The key is added to it.")],
    bits: Annotated[int, typer.Option(help="The key's size, from 2048 to 4096.")] = DEFAULT_BITS,
    config: Annotated[Path, typer.Option(help="This party's configuration file.")] = Path("config.toml"),
) -> None:
    """Make the joint Paillier key. Every party runs this at the same time, with its daemon stopped."""
    import asyncio

    from parties.compute.keygen import make_key
    from parties.files import read_document, write_text
    from protocols.consortium.proposals import Proposal

    said = [""]

    def report(text: str) -> None:
        if text != said[-1] and not sys.stderr.isatty():
            print(printable(text), file=sys.stderr)
        said.append(text)

    with showing(lambda: said[-1]):
        keyed, share = asyncio.run(make_key(config, read_document(Proposal, proposal, "proposal"), bits, report))
    write_text(proposal, keyed.to_toml())
    say(
        f"Made a {bits}-bit key. This party's share is {share}. Keep it private, and back it up.",
        f"{proposal} now holds the public key, and its fingerprint is {keyed.manifest.fingerprint}.",
        f"Send it to every member. Each site and party runs: smpc manifest sign {proposal.name}",
    )


@site_app.command("serve")
def serve_site(config: ConfigFile) -> None:
    """Run a site."""
    from parties import daemon
    from parties.site.daemon.service import serve

    try:
        daemon.run(serve, config)
    except DataError:
        if sys.stderr.isatty():
            raise
        # The message can quote the data, and a supervisor's log is no place for that.
        raise DataError("The site cannot read its data or its state folder. `smpc doctor` says why.") from None


@site_app.command()
def reload(
    config: ConfigFile,
    confirm: Annotated[bool, typer.Option("--confirm", help="Accept a large drop in the data.")] = False,
) -> None:
    """Read the rules, the policy and the data again, and show what has changed. Jobs under way are stopped."""
    from parties.site.custody.decisions import Custody
    from smpc._custody import reload_site

    say(*reload_site(Custody(config), confirm=confirm))


@site_app.command()
def freeze(
    config: ConfigFile,
    name: Annotated[
        str | None, typer.Argument(help="What requests will give as `dataset`. With none, list them.")
    ] = None,
    dataset: Annotated[str, typer.Option(help="The data set to freeze.")] = "main",
) -> None:
    """Keep the data as it is now under a name, so that a paper stays reproducible. Withdrawals still apply to it."""
    from parties.site.daemon import snapshot
    from parties.site.data.frozen import versions
    from smpc.cli.common import columns

    custody = _custody(config)
    if name is None:
        rows = [[one_line(each.name), each.source, _utc(each.time)] for each in versions(custody.state)]
        return say(*columns([["Version", "Data set", "Frozen"], *rows]) if rows else ["No version is frozen here."])
    say(f"Froze {snapshot.freeze(custody, name, dataset):,} rows of {dataset} as {name}.")
    custody.reload()
    return say("Analysts give that name as `dataset`, once every site has frozen it.")


@site_app.command()
def thaw(config: ConfigFile, name: str) -> None:
    """Delete a frozen version."""
    from parties.site.daemon import snapshot

    snapshot.thaw(custody := _custody(config), name)
    say(f"Deleted the frozen version {name}.")
    custody.reload()


@site_app.command()
def pause(config: ConfigFile) -> None:
    """Refuse every request that includes this site, also those under way."""
    _custody(config).pause()
    say("The site is paused, until `smpc site resume`.")


@site_app.command()
def resume(config: ConfigFile) -> None:
    """End a pause."""
    _custody(config).resume()
    say("The site answers again.")


@site_app.command()
def revoke(config: ConfigFile, analyst: str) -> None:
    """Refuse an analyst's requests, also those under way."""
    _custody(config).revoke(analyst)
    say(f"{analyst} has no access to this site, until `smpc site restore`.")


@site_app.command()
def restore(config: ConfigFile, analyst: str) -> None:
    """Undo `revoke`."""
    _custody(config).restore(analyst)
    say(f"{analyst} has the access that {config} gives.")


@site_app.command()
def reinstate(config: ConfigFile, analyst: str) -> None:
    """Renew an analyst's budgets at this site."""
    from smpc._custody import reinstate_analyst

    say(reinstate_analyst(_custody(config), analyst))


@site_app.command()
def analysts(config: ConfigFile) -> None:
    """Show each analyst's access, and what they have spent of their budgets."""
    from smpc._custody import standings
    from smpc.cli.common import columns

    custody = _custody(config)
    rows = [
        [name, access, *(f"{used:,} of {budget:,}" for used, budget in zip(spent, budgets, strict=True))]
        for name, access, spent, budgets in standings(custody)
    ]
    say(*columns([["Analyst", "Access", "Requests", "Refusals", "With hidden values", "Approximate"], *rows]))
    if custody.paused:
        say("The site is paused.")


@site_app.command()
def requests(
    config: ConfigFile, decided: Annotated[bool, typer.Option("--all", help="Also those decided on.")] = False
) -> None:
    """List the studies and requests that wait for approval, or whose approval is outdated."""
    from parties.site.access import MAIN
    from smpc._custody import UNDECIDED

    approvals = _custody(config).approvals
    listed = ((each, approvals.decision(each.digest)) for each in approvals.applications())
    shown = [(each, decision) for each, decision in listed if decided or decision in UNDECIDED]
    for each, decision in shown:
        remark = "" if decision == each.state else f" ({decision})"
        say(f"{each.code}  {each.analyst}, {each.state} since {_utc(each.time)}{remark}")
        if each.is_study:
            say(f"  Study: {one_line(each.title)}", f"  Requests: {len(each.requests):,}")
            continue
        say(f"  Data set: {json.loads(each.text).get('dataset') or MAIN}", f"  Variables: {', '.join(each.variables)}")
        say(f"  Request: {' '.join(each.text.splitlines())}", *(f"  Note: {notice}" for notice in each.notices))
    say(f"Read one with: smpc site review {config} CODE" if shown else "No request is waiting.")


@site_app.command()
def review(config: ConfigFile, code: Code) -> None:
    """Read what a study asks, and where its results come close to others. Nothing is sent."""
    application, lines = _custody(config).review(code)
    say(one_line(f"{application.title}, from {application.analyst}"), "", *map(_wrapped, lines), "")
    say(f"To allow exact answers: smpc site approve {config} {application.code}")
    say(f"To refuse them:         smpc site deny {config} {application.code}")


@site_app.command()
def approve(config: ConfigFile, code: Code) -> None:
    """Allow a study or a request of one analyst. After `review`, its answers are exact. The other rules still apply."""
    from smpc._custody import approve_application

    application, exact, lines = approve_application(_custody(config), code)
    say(*lines)
    if not exact:
        say(f"For exact ones, run `smpc site review {config} {application.code}`, and approve again.")
    say(f"Tell {application.analyst} to run it. To take this back, run: smpc site deny {config} {application.code}")


@site_app.command()
def deny(config: ConfigFile, code: Code) -> None:
    """Refuse a study or a request, or take back its approval."""
    from smpc._custody import deny_application

    say(deny_application(_custody(config), code))


@site_app.command()
def located(
    config: ConfigFile,
    job: Annotated[
        str | None, typer.Argument(help="Print this job's list as CSV. The start of its id will do.")
    ] = None,
) -> None:
    """Show the lists of this site's own records that approved jobs have left here."""
    from parties.site.custody.located import count_records, lists
    from smpc.cli.common import columns

    found = [path for path in lists(_custody(config).state) if path.stem.startswith(job or "")]
    if job is not None:
        if len(found) != 1:
            raise InvalidRequest(f"No one list belongs to the job {job!r}. See them with `smpc site located {config}`.")
        sys.stdout.write(found[0].read_text(encoding="utf-8"))
    elif found:
        rows = [[path.stem, _utc(path.stat().st_mtime), f"{count_records(path):,}"] for path in found]
        say(*columns([["Job", "Written", "Records"], *rows]), f"The files are in {found[0].parent}.")
    else:
        say("No job has left a list here.")
