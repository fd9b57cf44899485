// Which charts a node has. Headlines count from the node's start; lines are [key of a point, label, tone].
// least is the lowest top that an axis may have. logFrom makes it logarithmic, from that value up.

import { byteRate, bytes, count, latency, percent, plural, rate } from "./format.js";
import { quantile, sum } from "./history.js";

const queryCount = (s) => sum(s.traffic.queries);
const overall = (share, s) => latency(quantile(share, s.traffic.latency, queryCount(s)));
const sinceStart = () => "since the start";

const counter = (id, title, key, total, format = rate, tone = "good") => ({
  id, title, format, least: 1, lines: [[key, "rate", tone]], headline: total, detail: sinceStart,
});

function spared(unit, noun, total, format) {
  const served = (s) => s.traffic[`served_${unit}`];
  const fetched = (s) => s.traffic[`fetched_${unit}`];
  return {
    id: `spared-${unit}`, title: `${noun} spared`, format, least: 1,
    lines: [[`served${noun}`, "served", "good"], [`fetched${noun}`, "fetched", "warn"]],
    headline: (s) => total(served(s) - fetched(s)),
    detail: (s) => `${total(fetched(s))} fetched`,
  };
}

const hitRate = {
  id: "hit-rate", title: "Hit rate", format: percent, least: 1, lines: [["hitRate", "hits", "good"]],
  headline: (s) => percent(s.traffic.queries.hit / queryCount(s)),
  detail: sinceStart,
};

const queriesByOutcome = {
  id: "queries", title: "Queries", format: rate, least: 1, lines: [["hits", "hit", "good"], ["others", "other", "warn"]],
  headline: (s) => count(queryCount(s)),
  detail: (s) => ["miss", "bypass", "stale"].map((how) => `${count(s.traffic.queries[how])}\u00a0${how}`).join(", "),
};

const queryLatency = {
  id: "latency", title: "Median latency", format: latency, least: 1e-3, logFrom: 1e-6,
  lines: [["median", "p50", "info"], ["p99", "p99", "warn"]],
  headline: (s) => overall(0.5, s),
  detail: (s) => (queryCount(s) ? `99% within ${overall(0.99, s)}` : "no queries yet"),
};

const connections = {
  id: "connections", title: "Connections", format: count, least: 10,
  lines: [["connections", "clients", "info"], ["subscriptions", "subscriptions", "good"]],
  headline: (s) => count(s.connections),
  detail: () => "open now",
};

const storeSize = (title) => ({
  id: "store", title, format: bytes, least: 1000, lines: [["memory", "memory", "info"]],
  headline: (s) => bytes(s.store.bytes),
  detail: ({ store }) =>
    plural(store.events, "event") + (store.budget_bytes ? `, ${percent(store.bytes / store.budget_bytes)}\u00a0full` : ""),
});

export const figures = {
  edge: [
    hitRate,
    spared("events", "Events", count, rate),
    spared("bytes", "Bytes", bytes, byteRate),
    queryLatency,
    queriesByOutcome,
    connections,
    storeSize("Cache size"),
    counter("evictions", "Evictions", "evictions", (s) => count(s.store.evictions), rate, "warn"),
  ],
  standalone: [
    counter("queries", "Queries", "queries", (s) => count(queryCount(s))),
    counter("served-events", "Events served", "servedEvents", (s) => count(s.traffic.served_events)),
    counter("served-bytes", "Bytes served", "servedBytes", (s) => bytes(s.traffic.served_bytes), byteRate),
    queryLatency,
    counter("writes", "Writes", "writes", (s) => count(s.traffic.writes)),
    connections,
    storeSize("Store size"),
    counter("refused", "Refusals", "refusals", (s) => count(sum(s.traffic.refusals)), rate, "warn"),
  ],
};
