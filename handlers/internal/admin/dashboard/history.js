// Turns the totals of successive statuses into the points that the charts draw.

export const secondsKept = 600;

export const sum = (counts) => Object.values(counts).reduce((a, b) => a + b, 0);

// quantile estimates from cumulative buckets, as Prometheus's histogram_quantile does.
export function quantile(share, buckets, total) {
  if (total <= 0 || buckets.length === 0) return NaN;
  const rank = share * total;
  let below = { seconds: 0, count: 0 };
  for (const bucket of buckets) {
    if (bucket.count >= rank) {
      return below.seconds + ((bucket.seconds - below.seconds) * (rank - below.count)) / (bucket.count - below.count);
    }
    below = bucket;
  }
  return below.seconds;
}

export function between(before, after) {
  const seconds = after.uptime_seconds - before.uptime_seconds;
  const growth = (read) => read(after.traffic) - read(before.traffic);
  const perSecond = (read) => growth(read) / seconds;
  const queries = growth((t) => sum(t.queries));
  const hits = growth((t) => t.queries.hit);
  const buckets = after.traffic.latency.map(({ seconds }, i) => ({ seconds, count: growth((t) => t.latency[i].count) }));
  return {
    hitRate: hits / queries,
    queries: queries / seconds,
    hits: hits / seconds,
    others: (queries - hits) / seconds,
    median: quantile(0.5, buckets, queries),
    p99: quantile(0.99, buckets, queries),
    servedEvents: perSecond((t) => t.served_events),
    servedBytes: perSecond((t) => t.served_bytes),
    fetchedEvents: perSecond((t) => t.fetched_events),
    fetchedBytes: perSecond((t) => t.fetched_bytes),
    writes: perSecond((t) => t.writes),
    refusals: perSecond((t) => sum(t.refusals)),
    evictions: (after.store.evictions - before.store.evictions) / seconds,
  };
}

export class History {
  points = [];
  #previous;

  add(status) {
    // Totals start again with the node, so no rate spans a restart.
    const rates = this.#previous?.started === status.started ? between(this.#previous, status) : {};
    this.#previous = status;
    this.#push({
      ...rates,
      connections: status.connections,
      subscriptions: status.traffic.subscriptions,
      memory: status.store.bytes,
    });
  }

  // interrupt leaves a gap in every line.
  interrupt() {
    this.#previous = undefined;
    this.#push({});
  }

  #push(values) {
    const at = Date.now() / 1000;
    this.points = [...this.points.filter((point) => at - point.at <= secondsKept), { at, ...values }];
  }
}
