// The forms: running a filter, and purging.

import { byId, element, note, pill, problem } from "./dom.js";
import { count, date, latency, plural } from "./format.js";
import { act } from "./node.js";

const contentShown = 280;
const tones = { hit: "good", miss: "warn", bypass: "info", stale: "bad" };

// submit posts to the route that the form is named after, and shows the outcome below it.
async function submit(name, body, describe) {
  const result = byId(`${name}-result`);
  const buttons = byId(name).querySelectorAll("button");
  for (const button of buttons) button.disabled = true;
  result.replaceChildren(note("Working…"));
  try {
    result.replaceChildren(...describe(await act(name, body, byId("token").value.trim())).filter(Boolean));
  } catch (error) {
    result.replaceChildren(problem(error.cause === 401 ? "The admin token is missing or wrong." : error.message));
    if (error.cause === 401) byId("token").focus();
  } finally {
    for (const button of buttons) button.disabled = false;
  }
}

function eventRow(event) {
  const { content } = event;
  const summary = element("summary", "muted", `kind ${event.kind} · by ${event.pubkey.slice(0, 8)} · ${date(event.created_at)}`);
  return element("li", "",
    element("p", "content", content.length > contentShown ? `${content.slice(0, contentShown).toWellFormed()}…` : content),
    element("details", "", summary, element("pre", "", JSON.stringify(event, null, 1))));
}

function describeCoverage(c) {
  const covered = `${count(c.keys - c.uncovered)} of ${plural(c.keys, "key")} (${c.dimension}) covered`;
  return note(c.archive, covered, !c.feed_up && "no feed");
}

function describeTrial({ explanation, answer, refusal }) {
  const why = [element("p", "", explanation.reason), ...(explanation.coverage ?? []).map(describeCoverage)];
  if (!answer) return [element("p", "", pill("bad", "refused"), " ", refusal), ...why];
  const outcome = ` ${plural(answer.count, "event")} in ${latency(answer.seconds)}`;
  return [
    element("p", "", pill(tones[answer.cache], answer.cache), outcome, !answer.complete && ", perhaps not all"),
    ...why,
    answer.count > answer.events.length && note(`The newest ${answer.events.length} are shown.`),
    answer.count > 0 && element("ul", "rows", ...answer.events.map(eventRow)),
  ];
}

const purge = (what) =>
  submit("purge", JSON.stringify(what), ({ purged }) => [element("p", "", `Purged ${plural(purged, "event")} from this node.`)]);

export function connectActions() {
  byId("explain").addEventListener("submit", (event) => {
    event.preventDefault();
    submit("explain", byId("filter").value, describeTrial);
  });
  byId("purge").addEventListener("submit", (event) => {
    event.preventDefault();
    purge({ [event.submitter.value]: byId("targets").value.split(/[\s,]+/).filter(Boolean) });
  });
  byId("purge-everything").addEventListener("click", () => byId("confirm").showModal());
  byId("confirm-no").addEventListener("click", () => byId("confirm").close());
  byId("confirm-yes").addEventListener("click", () => {
    byId("confirm").close();
    purge({ everything: true });
  });
}

export function showActions(status) {
  byId("token-box").hidden = status.actions !== "token";
  byId("actions-off").hidden = status.actions !== "off";
  byId("actions").disabled = status.actions === "off";
  byId("purge").hidden = status.role !== "edge";
}
