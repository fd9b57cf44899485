package finder

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/goleak"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m,
		goleak.IgnoreAnyFunction("github.com/tidwall/buntdb.(*DB).backgroundManager"),
		goleak.IgnoreAnyFunction("os/signal.loop")) // the fuzzer's
}

// fakeNetwork is the only resolver and dialer that these tests use. It
// connects to nothing but the test's own servers, whatever address it is given.
type fakeNetwork struct {
	mu      sync.Mutex
	answers map[string][]string // by host
	routes  map[string]string   // from the address asked for to a server of the test's
	lookups []string
	dials   []string
}

func (n *fakeNetwork) LookupNetIP(_ context.Context, _, host string) (addrs []netip.Addr, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.lookups = append(n.lookups, host)
	for _, a := range n.answers[host] {
		addrs = append(addrs, netip.MustParseAddr(a))
	}
	return addrs, nil
}

func (n *fakeNetwork) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	n.mu.Lock()
	n.dials = append(n.dials, address)
	server := n.routes[address]
	n.mu.Unlock()
	if server == "" {
		return nil, errors.New("no such server in this test")
	}
	return new(net.Dialer).DialContext(ctx, network, server)
}

// publish makes a server of the test's seem to be at host, which resolves to the IP of address.
func (n *fakeNetwork) publish(host, address, server string) {
	n.answers[host] = []string{netip.MustParseAddrPort(address).Addr().String()}
	n.routes[address] = server
}

// testFinder is a finder on a store, with a clock and a network that the test controls.
type testFinder struct {
	*Finder
	tb       testing.TB
	cfg      Config
	dir      string
	store    *cache.Store
	archives []Archive
	clock    sync.Mutex
	now      time.Time
	network  fakeNetwork
	registry *prometheus.Registry
	logs     bytes.Buffer
	serial   int
}

// newTestFinder keeps the store in dir, or in memory if that is "".
func newTestFinder(tb testing.TB, dir string) *testFinder {
	r := &testFinder{tb: tb, cfg: DefaultConfig(), dir: dir, now: time.Unix(1_800_000_000, 0)}
	r.cfg.API.RequestDelay = 0
	r.network.answers, r.network.routes = map[string][]string{}, map[string]string{}
	r.restart()
	tb.Cleanup(func() { fixture.Check(r.tb, r.store.Close()) })
	return r
}

func (r *testFinder) getTime() time.Time {
	r.clock.Lock()
	defer r.clock.Unlock()
	return r.now
}

func (r *testFinder) advanceClock(d time.Duration) {
	r.clock.Lock()
	defer r.clock.Unlock()
	r.now = r.now.Add(d)
}

// restart makes a new finder with new metrics, and reopens a store that is on disk.
func (r *testFinder) restart() {
	r.tb.Helper()
	var err error
	if r.store == nil || r.dir != "" {
		if r.store != nil {
			fixture.Check(r.tb, r.store.Close())
		}
		r.store, err = cache.Open(cache.Config{Dir: r.dir, Role: cache.RoleCache, Archives: 3, Now: r.getTime})
		fixture.Check(r.tb, err)
	}
	r.registry = prometheus.NewRegistry()
	r.Finder, err = New(r.cfg, Options{
		Store: r.store, Archives: func() []Archive { return r.archives },
		Log: slog.New(slog.NewTextHandler(&r.logs, nil)), Metrics: r.registry,
	})
	fixture.Check(r.tb, err)
	r.Finder.now, r.guard = r.getTime, guard{lookupIP: r.network.LookupNetIP, dialIP: r.network.DialContext}
}

func (r *testFinder) putEvents(mark cache.ArchiveSet, events ...*nostr.Event) {
	for _, e := range events {
		r.store.Put(e, cache.Source{Archives: mark}, false)
	}
}

// newEvent returns a new event that names relays.
func (r *testFinder) newEvent(author int, kind nostr.Kind, urls ...string) *nostr.Event {
	r.serial++
	return fixture.Event(fixture.Key(author), kind, int64(r.serial), "", append([]string{"relays"}, urls...))
}

// storeNote stores a note that names relays.
func (r *testFinder) storeNote(author int, urls ...string) {
	r.putEvents(1, r.newEvent(author, 1, urls...))
}

func (r *testFinder) runCycle() []Candidate {
	r.tb.Helper()
	fixture.Check(r.tb, r.Cycle(r.tb.Context()))
	return r.Candidates()
}

// expectCandidates makes a cycle, and compares the list with "URL authors" lines.
func (r *testFinder) expectCandidates(expected ...string) {
	r.tb.Helper()
	var got []string
	for _, c := range r.runCycle() {
		got = append(got, fmt.Sprint(c.URL, " ", c.Authors))
	}
	if !slices.Equal(got, expected) {
		r.tb.Fatalf("the list is %q, expected %q\n%s", got, expected, &r.logs)
	}
}

func (r *testFinder) expectCount(what string, c prometheus.Collector, expected int) {
	r.tb.Helper()
	if got := int(testutil.ToFloat64(c)); got != expected {
		r.tb.Fatalf("%s: %d, expected %d\n%s", what, got, expected, &r.logs)
	}
}

func (r *testFinder) readState() map[string]string {
	state := map[string]string{}
	for _, key := range r.store.StateKeys("finder/") {
		state[key], _ = r.store.State(key)
	}
	return state
}

func newURLs(prefix string, n int) (urls []string) {
	for i := range n {
		urls = append(urls, fmt.Sprintf("wss://%s%d.example.org", prefix, i))
	}
	return urls
}
