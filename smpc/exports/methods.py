"""The paragraphs of a paper's methods: what was run, on what, and which numbers are approximate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from protocols.errors import SmpcError
from smpc.exports.sections import Exportable, Section

_APPROXIMATE = (
    ({"counts", "estimates"}, "counts and estimates are"),
    ({"counts"}, "estimates are exact, and counts are"),
    ({"estimates"}, "counts are exact, and estimates are"),
)
_SCHEMES = {"shamir": "Shamir secret sharing", "paillier": "threshold Paillier encryption and secret sharing"}


def _listed(items: Iterable[object]) -> str:
    found = list(dict.fromkeys(map(str, items)))
    return " and ".join(filter(None, [", ".join(found[:-1]), *found[-1:]]))


def _either(values: Iterable[int]) -> str:
    low, high = min(found := list(values)), max(found)
    return str(low) if low == high else f"{low} to {high}"


def _setting(results: Sequence[Exportable]) -> Iterator[str]:
    parts = [part for each in results for part in each.components.values() or [each]]
    receipts = [each.receipt() for each in parts]
    summaries: list[dict[str, Any]] = [each["summary"] for each in receipts]
    versions = sorted({version for each in summaries for version in each["versions"].values()})
    schemes = (_SCHEMES[each["manifest"].get("scheme", "shamir")] for each in receipts)
    consortia = (f"“{each['consortium']}”" for each in summaries)
    yield (
        f"Data from {_either(len(each['sites']) for each in summaries)} sites of the consortium "
        f"{_listed(consortia)} were analysed with {f'smpc {_listed(versions)}'.strip()}, "
        f"by secure multiparty computation ({_listed(schemes)}, among "
        f"{_either(len(each['parties']) for each in summaries)} compute parties). No person's record left its site."
    )
    yield (
        f"Values that rest on fewer than {_either(each['policy']['min_count'] for each in summaries)} people, or on "
        "people nearly all from one site, were withheld, as were values that would reveal them."
    )


def _exactness(sections: Sequence[Section]) -> Iterator[str]:
    results = [(each.name, each.result) for each in sections if each.result]
    close = [(name, result) for name, result in results if result.approximate]
    # A random effect for site has noise even where that is too slight to be marked. Its own sentence says how much.
    blurred = any(getattr(part, "blur", None) for _, each in results for part in (each, *each.components.values()))
    if results and not close:
        yield "No other noise was added." if blurred else "No noise was added: every number shown is exact."
    for kinds, what in _APPROXIMATE:
        if own := [(name, each) for name, each in close if set(each.approximate) == kinds]:
            noises = sorted({f"{each.noise:.1f}" for _, each in own if each.noise}, key=float)
            extent = f"The noise in a count has an SD of about {' to '.join(dict.fromkeys(noises[:1] + noises[-1:]))}"
            effect = ", an estimate moves as if so many people had come or gone, and intervals and tests allow for that"
            place = f"In {_listed(f'“{name}”' for name, _ in own)}" if own[0][0] else "In this result"
            exposed = "somebody" if "counts" in kinds else "a site"
            yield f"{place}, {what} approximate (marked ≈), since exact ones could have exposed {exposed}."
            if "counts" in kinds:
                yield f"{extent}{effect * ('estimates' in kinds)}." if noises else "Each site left out a few people."
    if close and len(close) < len(results):
        yield "All other results are exact."
    if failed := [f"“{s.name}” ({s.outcome.title.lower()})" for s in sections if isinstance(s.outcome, SmpcError)]:
        yield f"There is no result for {_listed(failed)}."


def paragraphs(sections: Sequence[Section]) -> list[str]:
    results = [each.result for each in sections if each.result]
    used = dict.fromkeys(sentence for each in results for sentence in each.methods())
    found = [_setting(results) if results else (), used, _exactness(sections)]
    return list(filter(None, map(" ".join, found)))
