package admin_test

import (
	"cmp"
	"strings"
	"testing"

	"github.com/perch/perch/handlers/internal/admin"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/mockrelay"
	"github.com/perch/perch/test/testclient"
)

const (
	baseTime = 1_700_000_000
	token    = "correct-horse-battery"
)

var alice, bob = fixture.Key(1), fixture.Key(2)

func startArchive(t *testing.T, events ...*nostr.Event) *mockrelay.Relay {
	t.Helper()
	archive := mockrelay.Start(t, mockrelay.Options{Hints: true})
	archive.Add(events...)
	return archive
}

// startEdge starts an edge whose archive stores events.
func startEdge(t *testing.T, events ...*nostr.Event) *harness.Embedded {
	t.Helper()
	return harness.StartEmbedded(t, harness.NewConfig(startArchive(t, events...).URL()))
}

func startStandalone(t *testing.T) *harness.Embedded {
	return harness.StartEmbedded(t, harness.NewConfig())
}

// serveAdmin listens on loopback regardless of config.Listen.
func serveAdmin(node *harness.Embedded, config admin.Config) *harness.Embedded {
	config.Node, config.Gatherer, config.Listen = node.Node, node.Registry, cmp.Or(config.Listen, node.Server.Listener.Addr())
	return node.Serve(fixture.Must(admin.New(config)))
}

// requestRoute sends a request such as "GET /status".
func requestRoute(node *harness.Embedded, route, body string, headers ...string) testclient.Response {
	method, path, _ := strings.Cut(route, " ")
	return node.HTTP.Do(method, path, body, headers...)
}

func formatAuthorFilter(key *nostr.SecretKey) string {
	return `{"authors":["` + key.PubKey().String() + `"]}`
}
