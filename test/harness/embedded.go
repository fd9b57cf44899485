// Package harness starts perch nodes on loopback for tests: in the test's own
// process (Embedded), or as a child process (Process).
//
// It does not import handlers, so that white-box tests of handlers can use it.
// The caller passes the handler:
//
//	node := harness.StartEmbedded(t, harness.NewConfig())
//	node.Serve(handlers.New(node.Node, handlers.Config{}))
package harness

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/gossip"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/gossiptest"
)

// NewConfig returns the default limits without rate limiting. With archiveURLs the node is an edge.
func NewConfig(archiveURLs ...string) edge.Config {
	config := edge.Config{Limits: edge.DefaultLimits()}
	config.Limits.NoRateLimit = true
	for _, url := range archiveURLs {
		config.Archives = append(config.Archives, edge.ArchiveConfig{URL: url})
	}
	return config
}

// Embedded is a node in the test's process, with a loopback listener. It is closed when the test ends.
type Embedded struct {
	*edge.Node
	Endpoint
	Config   edge.Config
	Registry *prometheus.Registry
	// Server may be adjusted before Serve.
	Server *httptest.Server
	// ShutdownHandler ends the handler's WebSockets and streams. It defaults to the Shutdown method of the handler.
	ShutdownHandler func(context.Context) error
	// Stop closes the handler, the listener and the node. It is idempotent.
	Stop func()

	tb        testing.TB
	transport *http.Transport
}

// StartEmbedded starts a node and waits for its archives' feeds. PublicURL
// defaults to the listener's address, and ArchiveTimeout to fixture.Timeout, so
// that a loaded machine causes no incomplete result.
func StartEmbedded(tb testing.TB, config edge.Config) *Embedded {
	tb.Helper()
	n := &Embedded{
		Registry: prometheus.NewRegistry(), Server: httptest.NewUnstartedServer(nil),
		tb: tb, transport: &http.Transport{DisableCompression: true},
	}
	n.Endpoint = newEndpoint(tb, n.Server.Listener.Addr().String())
	n.HTTP.Transport = n.transport
	config.Metrics = n.Registry
	config.PublicURL = cmp.Or(config.PublicURL, n.URL)
	config.ArchiveTimeout = cmp.Or(config.ArchiveTimeout, fixture.Timeout)
	node, err := edge.Start(config)
	fixture.Check(tb, err)
	n.Node, n.Config = node, config
	n.Stop = sync.OnceFunc(func() {
		n.Shutdown()
		n.transport.CloseIdleConnections()
		n.Server.Close()
		fixture.Check(tb, node.Close())
	})
	tb.Cleanup(n.Stop)
	WaitForFeeds(tb, node, true)
	return n
}

// Serve starts serving handler.
func (n *Embedded) Serve(handler http.Handler) *Embedded {
	n.setHandler(handler)
	n.Server.Start()
	return n
}

// ServeTLS is Serve with TLS. n.HTTP trusts the certificate.
func (n *Embedded) ServeTLS(handler http.Handler) *Embedded {
	n.setHandler(handler)
	n.Server.StartTLS()
	n.URL, n.HTTP.URL = "wss://"+n.Addr, n.Server.URL
	n.transport.TLSClientConfig = n.Server.Client().Transport.(*http.Transport).TLSClientConfig
	return n
}

func (n *Embedded) setHandler(handler http.Handler) {
	n.Server.Config.Handler = handler
	if h, ok := handler.(interface{ Shutdown(context.Context) error }); ok && n.ShutdownHandler == nil {
		n.ShutdownHandler = h.Shutdown
	}
}

// Shutdown calls ShutdownHandler, if it is set.
func (n *Embedded) Shutdown() {
	n.tb.Helper()
	if n.ShutdownHandler == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), fixture.Timeout)
	defer cancel()
	if err := n.ShutdownHandler(ctx); err != nil {
		n.tb.Errorf("shutting down the handler: %v", err)
	}
}

// JoinCluster makes the node a cluster member until the test ends.
func (n *Embedded) JoinCluster(network *gossiptest.Network, name string, seeds ...string) *gossip.Cluster {
	n.tb.Helper()
	cluster, err := network.Start(gossip.Config{Name: name, Replica: n.Replica(), Join: seeds, Metrics: n.Registry})
	fixture.Check(n.tb, err)
	n.tb.Cleanup(func() { _ = cluster.Close() })
	n.SetPeers(cluster)
	return cluster
}

// UpdateConfig applies update to n.Config and reloads the node.
func (n *Embedded) UpdateConfig(update func(*edge.Config)) {
	n.tb.Helper()
	update(&n.Config)
	fixture.Check(n.tb, n.Reload(n.Config))
}

// CommitEvents publishes events through a session, without a socket. All must be accepted.
func (n *Embedded) CommitEvents(events ...*nostr.Event) {
	n.tb.Helper()
	session, err := n.Open(netip.MustParseAddr("127.0.0.2"), nil)
	fixture.Check(n.tb, err)
	defer session.Close()
	verdicts := make(chan nostr.Verdict, len(events))
	for _, e := range events {
		session.Publish(e, func(verdict nostr.Verdict) { verdicts <- verdict })
	}
	for range events {
		if verdict := <-verdicts; !verdict.Accepted {
			n.tb.Fatalf("event refused: %s", verdict.Message)
		}
	}
}

// GetMetric returns the sum of the metric's series that have all the label values.
func (n *Embedded) GetMetric(name string, labelValues ...string) int {
	n.tb.Helper()
	return int(fixture.Metric(n.tb, n.Registry, name, labelValues...))
}

// WaitForMetric waits until GetMetric returns expected.
func (n *Embedded) WaitForMetric(expected int, name string, labelValues ...string) {
	n.tb.Helper()
	fixture.WaitUntil(n.tb, fmt.Sprintf("%s%v is %d", name, labelValues, expected), func() bool {
		return n.GetMetric(name, labelValues...) == expected
	})
}

// CountRefusals returns perch_refusals_total for reason.
func (n *Embedded) CountRefusals(reason string) int {
	n.tb.Helper()
	return n.GetMetric("perch_refusals_total", reason)
}

// WaitForRefusals waits until CountRefusals returns expected.
func (n *Embedded) WaitForRefusals(reason string, expected int) {
	n.tb.Helper()
	n.WaitForMetric(expected, "perch_refusals_total", reason)
}

// WaitForFeeds waits until every archive's feed and query connections are all
// up, or all down. Each connection fails and reconnects independently.
func WaitForFeeds(tb testing.TB, node *edge.Node, up bool) {
	tb.Helper()
	fixture.WaitUntil(tb, fmt.Sprintf("every archive connection has up=%t", up), func() bool {
		return !slices.ContainsFunc(node.Status().Archives, func(a edge.ArchiveStatus) bool {
			return a.FeedUp != up || a.Profile.Connected != up
		})
	})
}
