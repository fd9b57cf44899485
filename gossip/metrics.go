package gossip

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// dropReason is a value of the label "reason" of perch_cluster_drops_total.
type dropReason string

const (
	dropEntryTooLarge      dropReason = "entry_too_large"
	dropEntryNotApplied    dropReason = "entry_not_applied"
	dropFeedBroken         dropReason = "feed_broken"
	dropFeedWriteFailed    dropReason = "feed_write_failed"
	dropSubscriberSilent   dropReason = "subscriber_silent"
	dropForwardFailed      dropReason = "forward_failed"
	dropUnreadableMember   dropReason = "unreadable_member"
	dropSilentConnection   dropReason = "silent_connection"
	dropTooManyConnections dropReason = "too_many_connections"
	// These two are also the values of headerRefused.
	dropOtherGroup dropReason = "other_group"
	dropOtherNode  dropReason = "other_node"
)

const metricPrefix = "perch_cluster_"

// metrics is one collector, so that it can be unregistered at once.
type metrics struct {
	*prometheus.Registry
	shared, received prometheus.Counter
	catchUps, drops  *prometheus.CounterVec
}

func newMetrics(c *Cluster) *metrics {
	m := &metrics{Registry: prometheus.NewRegistry()}
	factory := promauto.With(m)
	newCounters := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: metricPrefix + name, Help: help}, labels)
	}
	m.shared = newCounters("entries_shared_total", "Entries added to this node's log.").WithLabelValues()
	m.received = newCounters("entries_received_total", "Entries applied from peers' feeds.").WithLabelValues()
	m.catchUps = newCounters("catch_ups_total", "Reconciliations with a peer.", "result")
	m.drops = newCounters("drops_total", "Entries, requests and connections dropped.", "reason")
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: metricPrefix + "members", Help: "Members of the cluster, this node included."},
		func() float64 { return float64(len(c.registry.getMembers()) + 1) })
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: metricPrefix + "log_bytes", Help: "Memory held by this node's log."},
		func() float64 { return float64(c.feed.memory.Used()) })

	addPeerMetric := func(name, help string, valueType prometheus.ValueType, getValue func(Member) int64) {
		desc := prometheus.NewDesc(metricPrefix+name, help, []string{"peer"}, nil)
		m.MustRegister(peerMetric{desc, func(out chan<- prometheus.Metric) {
			for _, member := range c.Members() {
				out <- prometheus.MustNewConstMetric(desc, valueType, float64(getValue(member)), member.Name)
			}
		}})
	}
	addPeerMetric("peer_connected", "1 while the feeds to and from a peer are both open.", prometheus.GaugeValue,
		func(peer Member) int64 { return int64(toBit(peer.Connected)) })
	addPeerMetric("peer_lag_entries", "Entries of this node that a peer has not acknowledged.", prometheus.GaugeValue,
		func(peer Member) int64 { return int64(peer.Lag) })
	addPeerMetric("peer_sent_bytes_total", "Feed and catch-up bytes sent to a peer.", prometheus.CounterValue,
		func(peer Member) int64 { return peer.BytesSent })
	addPeerMetric("peer_received_bytes_total", "Feed and catch-up bytes received from a peer.", prometheus.CounterValue,
		func(peer Member) int64 { return peer.BytesReceived })
	return m
}

func (m *metrics) recordDrop(reason dropReason) { m.drops.WithLabelValues(string(reason)).Inc() }

// peerMetric is computed at each scrape, so that a peer's series ends when the peer leaves.
type peerMetric struct {
	desc *prometheus.Desc
	prometheus.CollectorFunc
}

func (m peerMetric) Describe(out chan<- *prometheus.Desc) { out <- m.desc }

func toBit(isSet bool) int {
	if isSet {
		return 1
	}
	return 0
}
