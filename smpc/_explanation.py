"""Who would learn what from a request. It is worked out from public things only, and nothing is sent."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from protocols.consortium.manifest import Manifest
from protocols.consortium.messages import Order
from protocols.disclosure.openings import CONCENTRATION, EVERY_JOB, LEVERAGE
from protocols.job.analysis import Analysis
from protocols.job.report import Grid, Report
from protocols.paillier.promise import WEAKER_PROMISE
from protocols.runtime import stages
from protocols.runtime.orders import ConsortiumDefinition, chosen_sites
from protocols.runtime.registry import plan_analysis
from smpc.combined import plan_combination
from smpc.combined.combination import Combination
from smpc.exports import hypertext, text

_HEADINGS = {
    "analyst": "You would learn",
    "parties": "Each compute party may learn",
    "sites": "Each site may learn",
    "rules": "Under this manifest's policy (a site may be stricter)",
    "caveats": "Not hidden",
}
_REQUEST = "The request, and who made it."


@dataclasses.dataclass(frozen=True)
class Explanation:
    title: str
    request: dict[str, Any]
    variables: list[str]
    labels: list[str]
    """Under which the parties may open values."""
    analyst: list[str]
    parties: list[str]
    sites: list[str]
    rules: list[str]
    caveats: list[str]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def report(self) -> Report:
        grids = [Grid([heading], [[item] for item in getattr(self, name)]) for name, heading in _HEADINGS.items()]
        return Report(self.title, grids)

    def to_html(self) -> str:
        lists = (hypertext.listing(heading, getattr(self, name)) for name, heading in _HEADINGS.items())
        return hypertext.wrapped(self.title, "".join(lists))

    _repr_html_ = to_html

    def __repr__(self) -> str:
        lines = [text.paragraph(self.title)]
        for name, heading in _HEADINGS.items():
            lines += ["", heading, *(text.paragraph(item, "  - ", "    ") for item in getattr(self, name))]
        return "\n".join(lines)


def explain(asked: Mapping[str, Any], definition: ConsortiumDefinition) -> Explanation:
    if combination := plan_combination(asked, definition.codebook):
        return _of_components(combination, definition)
    analysis = plan_analysis(asked, definition.codebook)
    manifest, request, own = definition.manifest, analysis.request, analysis.disclosure()
    sites, signed = chosen_sites(request, manifest), request.model_dump_json(exclude_none=True)
    variables = sorted(definition.plan_with_variables(Order.model_construct(request=signed))[1])  # type: ignore[call-arg]
    opens = {**EVERY_JOB, **own.opens, **(stages.OPENED if analysis.plan.expressions.provisional else {})}
    where = f"all {len(sites)} sites" if sites == manifest.site_names else ", ".join(sites)
    subject = request.analysis + f" of {', '.join(variables)}" * bool(variables)
    values = sorted(opens, key=lambda label: (label == "masked", label.startswith("verdict")))
    return Explanation(
        title=f"Who would learn what from {subject}, at {where} of {manifest.name}",
        request=json.loads(signed),
        variables=variables,
        labels=list(opens),
        analyst=[own.result, "Or that the request was refused, and under which rule."],
        parties=[
            _REQUEST,
            *(opens[label] for label in values),
            *(own.site_facts or ["No site's own values or size."]),
        ],
        sites=[_REQUEST, *own.sites, "No other site's values or size."],
        rules=list(_rules(analysis, manifest, len(sites))),
        caveats=[
            f"{manifest.threshold + 1} of the {len(manifest.parties)} parties together could read a site's sums.",
            *[WEAKER_PROMISE] * (manifest.scheme == "paillier"),
            "How long a site takes shows roughly how many rows it has.",
            "A member can subtract its own people from any pooled number that it learns.",
            *own.caveats,
        ],
    )


def _of_components(combination: Combination[Any], definition: ConsortiumDefinition) -> Explanation:
    parts = [explain(each, definition) for each in combination.requests.values()]
    lists = {
        key: list(dict.fromkeys(item for each in parts for item in getattr(each, key)))
        for key in ("variables", "labels", *_HEADINGS)
    }
    lists["rules"].insert(0, f"It is sent as {len(parts)} ordinary requests, each of which counts and is judged alone.")
    subject = combination.request.analysis + f" of {', '.join(lists['variables'])}"
    place = parts[0].title[parts[0].title.rindex(", at ") :]
    return Explanation(f"Who would learn what from {subject}{place}", combination.asked, **lists)


def _rules(analysis: Analysis[Any], manifest: Manifest, sites: int) -> Iterator[str]:
    policy, request, own = manifest.policy, analysis.request, analysis.disclosure()
    if consent := analysis.consent:
        yield f"Every site must have set {consent}, or the request is refused."
    if not own.pooled:
        yield f"Each site's own model must rest on at least {policy.min_count} people in every level."
    else:
        if sites < policy.min_sites:
            yield f"This request WILL BE REFUSED: it has {sites} sites, and min_sites is {policy.min_sites}."
        outside = f", with {policy.min_outside} outside any one site" * (policy.min_outside > 0)
        yield f"Each number rests on at least {policy.min_count} people{outside}. A smaller group is hidden or refused."
        yield f"At least {policy.min_sites} sites must have somebody in the analysis."
    if CONCENTRATION.keys() & own.opens:
        yield f"Nobody may hold more than {policy.max_dominance:.0%} of a sum."
    if LEVERAGE.keys() & own.opens:
        ratio, leverage = policy.max_parameter_ratio, policy.max_leverage
        yield f"The model may have {ratio:g} parameters for each person, and nobody a leverage above {leverage:g}."
    if not policy.check_differencing:
        yield "Requests are NOT compared with earlier ones, so two results may differ by one person."
    else:
        remedy = "you get an approximate one, marked as such" if request.allow_trimming else "it is refused"
        yield (
            "Its groups enter the sites' history. If an exact answer, alone or with earlier ones, could expose a few "
            f"people, {remedy}. It is exact if every custodian has approved it (smpc submit)."
        )
        if sites < len(manifest.sites):
            yield "Results with and without a site reveal it, so that needs the site's allow_site_comparison."
    yield (
        f"You may make {policy.request_budget:,} requests, with {policy.refusal_budget:,} refusals and "
        f"{policy.suppression_budget:,} that have hidden values, until the custodians renew your budgets. "
        "After as many approximate answers, only approved requests are exact. A repeat costs nothing."
    )
