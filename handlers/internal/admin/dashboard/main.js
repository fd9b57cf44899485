// Polls the node and keeps the page current.

import { connectActions, showActions } from "./actions.js";
import { Chart } from "./chart.js";
import { byId } from "./dom.js";
import { figures } from "./figures.js";
import { duration } from "./format.js";
import { History } from "./history.js";
import { readCandidates, readStatus } from "./node.js";
import { showCandidates, showPanels } from "./panels.js";

const pollMillis = 2000;
const candidateMillis = 30000;
const candidatesShown = 20;

const history = new History();
let charts = [];
let last; // the latest status
let answeredAt;
let candidatesDue = 0;

function showLiveness(tone, word, trouble = "") {
  byId("liveness").className = `pill ${tone}`;
  byId("liveness").textContent = word;
  byId("outage").hidden = !trouble;
  if (byId("outage").textContent !== trouble) byId("outage").textContent = trouble; // an alert is read out at each change
  document.body.classList.toggle("unreachable", tone === "bad");
}

function show(status) {
  if (status.role !== last?.role) {
    charts = figures[status.role].map((spec) => new Chart(spec));
    byId("charts").replaceChildren(...charts.map((chart) => chart.card));
  }
  history.add(status);
  for (const chart of charts) chart.update(status, history.points);
  showPanels(status);
  showActions(status);
  const identity = [status.role, status.public_url, status.version, `up\u00a0${duration(status.uptime_seconds)}`];
  byId("identity").textContent = identity.filter(Boolean).join(" · ");
  document.title = `perch · ${status.public_url}`;
  if (status.not_ready) showLiveness("warn", "not ready", `The node is not ready: ${status.not_ready}`);
  else showLiveness("good", "live");
  document.querySelector("main").hidden = false;
  last = status;
  answeredAt = new Date();
}

function showOutage(error) {
  history.interrupt();
  const cause = error.cause ? ` (${error.message})` : "";
  const age = answeredAt ? ` These figures are from ${answeredAt.toLocaleTimeString()}.` : "";
  showLiveness("bad", "no answer", `The node is not answering${cause}.${age} Trying again…`);
}

async function poll() {
  try {
    const status = await readStatus();
    if (Date.now() >= candidatesDue) {
      showCandidates(await readCandidates(candidatesShown), status.finder);
      candidatesDue = Date.now() + candidateMillis;
    }
    show(status);
  } catch (error) {
    console.error(error);
    showOutage(error);
  }
  setTimeout(poll, pollMillis);
}

connectActions();
poll();
