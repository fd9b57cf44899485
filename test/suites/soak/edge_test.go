package soak_test

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

// baseTime is a created_at well in the past.
const baseTime = 1_700_000_000

// startEdge starts an edge in the test's process, behind a trusted proxy address.
func startEdge(t *testing.T, config edge.Config, archiveURLs ...string) *harness.Embedded {
	t.Helper()
	config.Archives = harness.NewConfig(archiveURLs...).Archives
	node := harness.StartEmbedded(t, config)
	return node.Serve(handlers.New(node.Node, handlers.Config{TrustedProxies: []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")}}))
}

// connectClient opens a WebSocket until the test ends. clientAddress may be "".
func connectClient(t *testing.T, url, clientAddress string) *testclient.Client {
	t.Helper()
	var headers []string
	if clientAddress != "" {
		headers = []string{"X-Forwarded-For", clientAddress}
	}
	client, err := testclient.TryDial(fixture.NewContext(t), t, url, headers...)
	fixture.Check(t, err)
	t.Cleanup(client.Close)
	return client
}

// expectResult checks that the stored answer is complete, and is those events.
func expectResult(t *testing.T, sub *testclient.Subscription, expected ...*nostr.Event) {
	t.Helper()
	actual, err := sub.WaitForResult(fixture.NewContext(t))
	fixture.Check(t, err)
	if !actual.IsComplete() || !haveSameIDs(actual.Events, expected) {
		t.Fatalf("got %d events with hints %v, expected a complete answer of %d", len(actual.Events), actual.Hints.Words(), len(expected))
	}
}

func haveSameIDs(a, b []*nostr.Event) bool {
	sorted := func(events []*nostr.Event) []nostr.ID {
		return slices.SortedFunc(slices.Values(fixture.IDs(events)), nostr.ID.Compare)
	}
	return slices.Equal(sorted(a), sorted(b))
}

// topic is a value of the t tag. Each is cached apart, so each starts cold.
type topic int

func (tp topic) newFilter() nostr.Filter { return fixture.Filter(`{"kinds":[1],"#t":["%d"]}`, tp) }

func (tp topic) newNote(author *nostr.SecretKey, at int64, content string) *nostr.Event {
	return fixture.Event(author, 1, at, content, []string{"t", fmt.Sprint(tp)})
}

// newAbsentID returns the n-th id that no event has.
func newAbsentID(n int) nostr.ID { return sha256.Sum256(fmt.Appendf(nil, "absent %d", n)) }

func newPadding(bytes int) string { return strings.Repeat("x", bytes) }
