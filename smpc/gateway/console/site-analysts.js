import { call, send } from "./api.js";
import { badge, button, card, el, fill, heading, link, table } from "./dom.js";
import { live } from "./live.js";
import { attempter, saidNotice } from "./problems.js";
import { logAddress } from "./site-log.js";
import { nameOf } from "./words.js";

const TONES = { allowed: "good", revoked: "bad" };
const HEADERS = ["Analyst", "Access", "Requests", "Refusals", "With hidden values", "Approximate"];
const CAUTION = "Read their requests first: many that differ in one threshold are how a person is singled out.";

export async function analystsPage(_, signal) {
  const { attempt, fault } = attempter(signal);
  const said = el("div");

  function row({ name, access, spent, budgets }) {
    const path = (step) => `analysts/${step}?${new URLSearchParams({ name })}`;
    const tool = (label, act) =>
      button(
        label,
        attempt(() => (fill(said), act()).finally(list.refresh)),
        { "aria-label": `${label}: ${name}` },
      );
    const renew = async () =>
      confirm(`Renew the budgets of ${name}? ${CAUTION}`) &&
      fill(said, saidNotice(await call(path("reinstate"), { method: "POST" })));
    const [label, step] = access === "revoked" ? ["Restore access", "restore"] : ["Revoke access", "revoke"];
    return [
      link(logAddress({ analyst: name }), name),
      badge(nameOf(access), TONES[access]),
      ...[0, 1, 2, 3].map((at) => spent && used(spent[at], budgets[at])),
      el(
        "div",
        { class: "tools" },
        tool("Renew budgets", renew),
        tool(label, () => send(path(step), { method: "POST" })),
      ),
    ];
  }

  const headers = [...HEADERS, el("span", { class: "unseen" }, "Change")];
  const list = await live(
    signal,
    () => call("analysts", { signal }),
    (all) => table("Analysts", headers, all.map(row)),
  );
  const note =
    "An analyst who has used up the last budget gets only approximate answers until you renew it, " +
    "and one who has used up any other is refused. A revocation takes effect at once.";
  return [
    heading(
      "Analysts",
      "Each one’s access to this site, and what they have spent here. A name leads to their requests.",
    ),
    fault,
    said,
    card(null, list.element, el("p", { class: "note" }, note)),
  ];
}

function used(spent, budget) {
  const words = `${spent.toLocaleString("en")} of ${budget.toLocaleString("en")}`;
  return spent >= budget ? badge(`${words}: used up`, "bad") : words;
}
