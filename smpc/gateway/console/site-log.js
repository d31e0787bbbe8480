import { call, send } from "./api.js";
import { button, card, download, el, facts, field, fill, heading, link, table } from "./dom.js";
import { attempter, saidNotice } from "./problems.js";
import { requestFacts, requestInBrief } from "./request-words.js";
import { nameOf, valueText, when } from "./words.js";

const [PAGE, MOST] = [50, 5000];
// In the row already, or of use only to a verifier.
const UNSHOWN = /^(number|event|analyst|member|format|previous|issued)$|signature$/;
const EVENTS = {
  started: "The site started",
  stopped: "The site stopped",
  accepted: "Request accepted",
  declined: "Request turned away",
  withdrew: "The site left the job",
  aborted: "A check among members failed",
  located: "The job left you a list of records",
  loaded: "Data and rules loaded",
  "reload held": "Reload held: much of the data had gone",
  "drop confirmed": "You accepted a drop in the data",
  paused: "You paused the site",
  resumed: "You resumed",
  revoked: "You revoked access",
  restored: "You restored access",
  reinstated: "You renewed the budgets",
  submitted: "Study submitted",
  reviewed: "You checked a study",
  approved: "You approved",
  denied: "You denied",
};
const OUTCOMES = {
  answered: "Result released",
  approximate: "Result released, with noise",
  suppressed: "Result released, with hidden values or noise",
  repeated: "Earlier result given again",
  refused: "Refused, or the fit failed",
  declined: "Turned away by a site’s rules",
  interrupted: "Broke off while its guards were checked",
  unfinished: "Broke off after its guards had passed",
  failed: "Broke off",
  unsettled: "The parties have not agreed on the outcome",
  unknown: "The site crashed during the job",
};

export const logAddress = (filters) => `#/log?${new URLSearchParams(filters)}`;

export const jobLink = (job, attributes) => link(logAddress({ job }), el("code", {}, job.slice(0, 8)), attributes);

export async function logPage(consortium, signal, query = "") {
  const filters = Object.fromEntries([...new URLSearchParams(query)].filter(([, value]) => value));
  const { attempt, fault } = attempter(signal);
  const [list, said] = [el("div", { class: "log" }), el("div")];

  async function load(last) {
    const { entries, more } = await call(`audit?${new URLSearchParams({ ...filters, last })}`, { signal });
    const older = async () => {
      await load(last + PAGE);
      list.querySelector(`tbody tr:nth-child(${last + 1}) summary`)?.focus();
    };
    const next = last < MOST ? button("Show older entries", attempt(older)) : "For older entries, download the log.";
    const rows = entries.map((each) => row(consortium, each));
    fill(
      list,
      rows.length > 0 && table("Audit log", ["No.", "Time", "What happened", "Analyst", "Job", "Details"], rows),
      el("p", { class: "note" }, more ? next : rows.length === 0 && "No entry fits."),
    );
  }

  async function verify(offline) {
    fill(said);
    try {
      fill(said, saidNotice(await call(`audit/verify?offline=${offline}`, { method: "POST" })));
    } catch (problem) {
      if (problem.status === 503 && !offline)
        fill(
          said,
          el(
            "p",
            { class: "notice" },
            button(
              "Check the chain alone",
              attempt(() => verify(true)),
            ),
          ),
        );
      throw problem;
    }
  }

  function onsubmit(event) {
    event.preventDefault();
    const address = logAddress([...new FormData(event.target)].map(([name, value]) => [name, value.trim()]));
    if (location.hash === address) attempt(() => load(PAGE))(event);
    else location.hash = address;
  }

  const save = async () => download(await (await send("audit/export")).blob(), `${consortium.site}-audit.jsonl`);
  const filter = (name, label, type) => field(label, el("input", { name, type, value: filters[name] }));
  const form = el(
    "form",
    { class: "filters", onsubmit },
    filter("analyst", "Analyst", "text"),
    filter("job", "Job", "text"),
    filter("since", "From the day (UTC)", "date"),
    el("button", {}, "Show"),
  );
  await load(PAGE).catch((problem) => fill(list, el("p", { class: "verdict bad" }, problem.message)));
  const lead = "Every request and decision at this site, the newest first. It holds no data and no results.";
  return [
    heading(
      "Audit log",
      lead,
      button(
        "Verify",
        attempt(() => verify(false)),
      ),
      button("Download", attempt(save)),
    ),
    fault,
    said,
    card(null, form, list),
  ];
}

function row(consortium, { entry, asked }) {
  const { number, time, event, outcome, analyst, job, code, title, reason, exact, included } = entry;
  const words = event === "ended" ? (OUTCOMES[outcome] ?? outcome) : (EVENTS[event] ?? nameOf(`${event}`));
  const extent =
    event === "approved"
      ? exact
        ? " exact answers"
        : " access only"
      : included === false
        ? ", without this site’s people"
        : "";
  // The rest of an entry is long, and is drawn only when it is opened.
  const ontoggle = ({ target }) =>
    target.children.length === 1 &&
    target.append(
      facts([
        ...(asked ? requestFacts(consortium, asked, entry.variables) : []),
        ...Object.entries(entry)
          .filter(([key]) => !UNSHOWN.test(key) && !(asked && key === "request"))
          .map(([key, value]) => [el("code", {}, key), el("code", {}, valueText(value))]),
      ]),
    );
  return [
    number,
    el("time", { datetime: time }, when(time)),
    words + extent,
    analyst,
    job && jobLink(job),
    [
      asked && [nameOf(asked.analysis), requestInBrief(consortium, asked)],
      code && el("div", {}, link(`#/studies/${code}`, title ? `“${title}”` : code)),
      reason && el("p", {}, reason),
      el("details", { ontoggle }, el("summary", { "aria-label": `More of entry ${number}` }, "More")),
    ],
  ];
}
