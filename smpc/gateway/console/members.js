// Who is online, as `smpc status` tells it.

import { call } from "./api.js";
import { badge, card, el, fill, table, withCode } from "./dom.js";
import { live } from "./live.js";
import { counted, nameOf } from "./words.js";

const TONES = { ready: "good", offline: "bad", faulty: "bad" };

export function membersCard(signal) {
  const verdict = el("p", { class: "verdict", role: "status" }, "Asking the parties…");
  const list = el("div");

  function draw({ members, obstacle, budgets = {}, proposals = [] }) {
    const state = (member) => [badge(nameOf(member.state), TONES[member.state] ?? "wary"), " ", member.note];
    const rows = members.map((member) => [member.name, nameOf(member.role), member.version, state(member)]);
    fill(verdict, withCode(obstacle ?? "Analyses can run.")).className = `verdict ${obstacle ? "bad" : "good"}`;
    return [
      rows.length > 0 && table("Members", ["Member", "Role", "Version", "State"], rows),
      proposals.map(proposal),
      budgetsLeft(budgets),
    ];
  }

  const load = () => call("status", { signal }).catch((problem) => ({ members: [], obstacle: problem.message }));
  live(signal, load, draw).then(({ element }) => fill(list, element));
  return card("Who is online", verdict, list);
}

function proposal({ edition, fingerprint, yet_to_sign }) {
  const signers = yet_to_sign.length ? `Yet to sign: ${yet_to_sign.join(", ")}.` : "All have signed.";
  return el("p", { class: "note" }, `Proposed: edition ${edition} of the manifest (${fingerprint}). ${signers}`);
}

/** A request needs every site, so the one with least left sets the bound. */
function budgetsLeft(bySite) {
  const sites = Object.values(bySite);
  const least = (key, ...nouns) => counted(Math.min(...sites.map((each) => each[key])), ...nouns);
  const left = [
    least("requests", "request"),
    least("refusals", "refusal"),
    least("suppressions", "result with hidden values", "results with hidden values"),
    least("approximations", "approximate result"),
  ].join(", ");
  return sites.length > 0 && el("p", { class: "note" }, `Left of your budgets: ${left}.`);
}
