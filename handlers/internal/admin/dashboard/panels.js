// The lists: archives, cluster members, refusals and candidates.

import { byId, element, fill, note, pill, problem, row } from "./dom.js";
import { bytes, count, latency, plural } from "./format.js";

const roundTrip = (relay) => relay.latency_ns > 0 && latency(relay.latency_ns / 1e9);

function archiveRow(a) {
  const state = !a.connected ? pill("bad", "down") : a.feed_up ? pill("good", "up") : pill("warn", "no feed");
  const facts = note(
    a.info?.name,
    a.connected && roundTrip(a),
    a.feed_up && (a.resumable ? "resumable feed" : "live feed"),
    `pages of ${count(a.max_limit)}`,
    a.sync && "NIP-77",
    a.groups && "NIP-29 groups",
    a.gated ? "members only" : a.uses_auth && "uses AUTH",
  );
  return row(a.name, state, facts, problem(a.last_error));
}

function memberState(m) {
  if (!m.same_group) return pill("warn", "not sharing");
  if (!m.connected) return pill("bad", "disconnected");
  return m.catching_up ? pill("info", "catching up") : pill("good", "connected");
}

const memberRow = (m) =>
  row(m.name, memberState(m),
    note(m.address, `lag\u00a0${count(m.lag)}`, `sent\u00a0${bytes(m.bytes_sent)}`, `received\u00a0${bytes(m.bytes_received)}`));

export function showPanels(status) {
  fill(byId("archives"), status.archives.map(archiveRow), "None. This node is its own archive.");
  fill(byId("members"), (status.members ?? []).map(memberRow),
    status.members ? "No other member has joined." : "This node is not in a cluster.");
  const refusals = Object.entries(status.traffic.refusals).sort(([, a], [, b]) => b - a);
  fill(byId("refusals"), refusals.map(([reason, n]) => row(reason, element("span", "", count(n)))), "Nothing has been refused.");
}

function candidateState({ network, check }) {
  if (!check) return pill("", network !== "clearnet" ? network : "unchecked");
  if (!check.reachable) return pill("bad", "unreachable");
  return check.feed ? pill("good", "has a feed") : pill("warn", "no feed");
}

function candidateRow(c) {
  const check = c.check ?? {};
  const facts = note(
    `named by ${plural(c.authors, "author")}`,
    check.info?.name,
    roundTrip(check),
    check.page_cap && `pages of ${count(check.page_cap)}`,
    check.sync && "NIP-77",
    check.auth && `AUTH: ${check.auth}`,
  );
  return row(c.url, candidateState(c), facts, problem(check.error));
}

export function showCandidates({ best, total }, finderRuns) {
  byId("candidate-count").textContent = total > best.length ? `best ${best.length} of ${count(total)}` : "";
  fill(byId("candidates"), best.map(candidateRow), finderRuns ? "The finder has found none yet." : "The finder is off.");
}
