package edge_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func TestLimitsCountForEachAddressAndIPv6ByPrefix(t *testing.T) {
	var clock clock
	limits := edge.DefaultLimits()
	limits.ConnectionsPerAddress, limits.RequestsPerSecond = 1, 0.5
	node := startNode(t, edge.Config{Limits: limits, Now: clock.now})
	open := func(addr string) (*edge.Session, error) { return node.Open(netip.MustParseAddr(addr), nil) }
	first, err := open("2001:db8::1")
	if _, other := open("2001:db8:0:1::1"); err != nil || other != nil {
		t.Fatal(err, other)
	}
	if _, err := open("2001:db8::2"); err == nil || !strings.Contains(err.Error(), "connections-per-address") {
		t.Errorf("a second connection from one prefix: %v", err)
	}
	for i := 0; err == nil && i < 1000; i++ {
		_, err = first.Peek([]nostr.Filter{nostr.All()})
	}
	if err == nil || !strings.Contains(err.Error(), "requests-per-second") {
		t.Fatalf("above the rate limit: %v", err)
	}
	clock.advance(time.Minute)
	if _, err := first.Peek([]nostr.Filter{nostr.All()}); err != nil {
		t.Errorf("after a pause: %v", err)
	}
}

func TestOpenFiltersAreBoundedInMemory(t *testing.T) {
	c, large := connect(t, startNode(t, edge.Config{})), fixture.Filter(`{"#t":["%s"]}`, strings.Repeat("x", 1_000_000))
	opened := 0
	for c.Subscribe(fmt.Sprint(opened), []nostr.Filter{large}) == nil {
		opened++
	}
	if opened < 10 || opened > 20 {
		t.Fatalf("%d filters of 1 MB were accepted, expected 10 to 20", opened)
	}
	c.Unsubscribe("0")
	c.subscribe("replacement", large)
}
