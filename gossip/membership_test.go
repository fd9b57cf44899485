package gossip_test

import (
	"context"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/perch/perch/gossip"
)

func withListen(address string) func(*node) { return func(n *node) { n.cfg.Listen = address } }

func withGroup(group string) func(*node) { return func(n *node) { n.group.Store(group) } }

func TestAPartitionHealsAfterEachSideThoughtTheOtherDead(t *testing.T) {
	w := newTestNetwork(t)
	seed := w.start("seed")
	a, b, c := w.start("a", withSeed(seed)), w.start("b", withSeed(seed)), w.start("c", withSeed(seed))
	w.waitUntilConverged(seed, a, b, c)
	_ = seed.Close() // so that only last known addresses can heal it
	w.Cut("a", "b", "c")
	w.waitUntil("each side has given the other up", func() bool {
		return len(a.Members()) == 0 && b.member("a").Name == "" && c.member("a").Name == ""
	})
	a.share("from a")
	b.share("from b")
	w.Heal()
	w.waitUntilConverged(a, b, c)
	w.expect(a, 3, "from b")
	w.expect(b, 3, "from a")
}

func TestANodeThatReturnsOnAnotherAddressIsTakenBack(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a")
	b, c := w.start("b", withSeed(a)), w.start("c", withSeed(a))
	w.waitUntilConverged(a, b, c)
	w.crash(c, "a", "b")
	a.share("while c was down")
	c = w.start("c", withSeed(a))
	w.waitUntilConverged(a, b, c)
	w.expect(c, 0, "while c was down")
}

func TestALeavingNodeDeliversItsLastEntriesAndIsDroppedWithoutProbing(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a", withoutProbing)
	b := w.start("b", withSeed(a), withLongLeaveTimeout)
	w.waitUntilConverged(a, b)
	b.share(makeEntries(500, 100)...)
	if err := b.Close(); err != nil {
		t.Fatal(err)
	}
	w.expect(a, 1, makeEntries(500, 100)...)
	w.waitUntil("a has dropped b", func() bool { return len(a.Members()) == 0 })
}

func TestAJoinNameIsResolvedAgainAndMayIncludeThisNodeAndAbsentOnes(t *testing.T) {
	w := newTestNetwork(t)
	var lookups atomic.Int32
	var records atomic.Pointer[[]netip.Addr]
	records.Store(&[]netip.Addr{})
	b := w.start("b")
	_, port, _ := net.SplitHostPort(b.Addr())
	a := w.start("a", func(n *node) {
		n.cfg.Join = []string{"perch.test", "perch.test:" + port} // the first, on a's own port, is a itself
		n.cfg.Network.Lookup = func(_ context.Context, _, host string) ([]netip.Addr, error) {
			if ip, err := netip.ParseAddr(host); err == nil {
				return []netip.Addr{ip}, nil
			}
			lookups.Add(1)
			return *records.Load(), nil
		}
	})
	w.waitUntil("the name has failed to resolve", func() bool { return lookups.Load() > 2 })
	records.Store(&[]netip.Addr{netip.IPv6Loopback(), netip.MustParseAddr("127.0.0.1")})
	w.waitUntilConverged(a, b)
	if members := a.Members(); len(members) != 1 {
		t.Errorf("a's members are %v", members)
	}
}

func TestNodesMeetOverIPv6(t *testing.T) {
	w := newTestNetwork(t)
	probe, err := net.Listen("tcp", "[::1]:0")
	if err != nil {
		t.Skipf("no IPv6 loopback: %v", err)
	}
	_ = probe.Close()
	a := w.start("a", withListen("[::1]:0"))
	b := w.start("b", withListen("[::1]:0"), withSeed(a))
	a.share("hello")
	w.waitUntilConverged(a, b)
	w.expect(b, 1, "hello")
}

func TestAWildcardOrNamedListenAdvertisesARealAddress(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		listen, advertise string
		loopback          bool
	}{{":0", "", false}, {"localhost:0", "", true}, {"0.0.0.0:0", "localhost", true}} {
		n := (&testNetwork{tb: t}).start("a", withListen(c.listen), func(n *node) { n.cfg.Advertise = c.advertise })
		got := netip.MustParseAddrPort(n.Addr())
		if got.Port() == 0 || got.Addr().IsUnspecified() || c.loopback && !got.Addr().IsLoopback() {
			t.Errorf("%+v advertises %v", c, got)
		}
		_ = n.Close()
	}
}

// logMatcher notes that a log line held a phrase.
type logMatcher struct {
	phrase string
	seen   atomic.Bool
}

func (l *logMatcher) Write(line []byte) (int, error) {
	if strings.Contains(string(line), l.phrase) {
		l.seen.Store(true)
	}
	return len(line), nil
}

func (l *logMatcher) attachToWarnings(n *node) {
	n.cfg.Log = slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{Level: slog.LevelWarn}))
}

func TestANodeWithAnotherKeyIsNoMemberAndIsReported(t *testing.T) {
	w := newTestNetwork(t)
	warning := &logMatcher{phrase: "another cluster key"}
	a := w.start("a", warning.attachToWarnings)
	a.share("secret")
	otherKeyNode := w.start("other-key", withSeed(a), func(n *node) { n.cfg.Key = [32]byte{2} })
	w.waitUntil("a has turned it away", warning.seen.Load)
	if len(a.Members())+len(otherKeyNode.Members()) > 0 {
		t.Error("they are members of one cluster")
	}
	w.expect(otherKeyNode, 0)
}

func TestANodeOfAnotherGroupIsAMemberThatGetsNothing(t *testing.T) {
	w := newTestNetwork(t)
	refused := &logMatcher{phrase: "another group"}
	a := w.start("a", withGroup("red"))
	a.share("red")
	b := w.start("b", withGroup("blue"), withSeed(a), refused.attachToWarnings)
	w.waitUntil("b has been refused", refused.seen.Load)
	w.waitUntil("b lists a", func() bool { return b.member("a").Name == "a" })
	if m := b.member("a"); m.SameGroup || m.Connected {
		t.Errorf("b sees %+v", m)
	}
	w.expect(b, 0)
}

func TestAChangeOfGroupEndsTheFeedsAndDropsTheLog(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a", withGroup("red"))
	red := w.start("red", withGroup("red"), withSeed(a))
	blue := w.start("blue", withGroup("blue"), withSeed(a))
	a.share("for red")
	w.waitUntilConverged(a, red)
	a.group.Store("blue")
	a.share("for blue")
	red.share("from red")
	w.waitUntilConverged(a, blue)
	w.waitUntil("red knows", func() bool { m := red.member("a"); return m.Name == "a" && !m.SameGroup })
	w.expect(red, 1, "for red")
	w.expect(blue, 1, "for blue")
	w.expect(a, 2)
}

func TestANodeThatLeftItsGroupUnseenCatchesUpOnReturning(t *testing.T) {
	w := newTestNetwork(t)
	a := w.start("a")
	b := w.start("b", withSeed(a))
	w.waitUntilConverged(a, b)
	w.Cut("a", "b")
	b.group.Store("other")
	b.share("for the other group")
	b.group.Store("")
	w.Heal()
	w.waitUntilConverged(a, b)
	w.expect(a, 2)
	w.expect(b, 2)
}

func TestABadConfigurationIsRefusedByName(t *testing.T) {
	taken := newTestNetwork(t).start("taken").Addr()
	for expected, invalidate := range map[string]func(*gossip.Config){
		"cluster key":       func(c *gossip.Config) { c.Key = [32]byte{} },
		"node name":         func(c *gossip.Config) { c.Name = "a\nb" },
		"replica":           func(c *gossip.Config) { c.Replica = nil },
		"log size":          func(c *gossip.Config) { c.LogBytes = -1 },
		`port "99999"`:      func(c *gossip.Config) { c.Listen = "127.0.0.1:99999" },
		"already in use":    func(c *gossip.Config) { c.Listen = taken },
		"join address":      func(c *gossip.Config) { c.Join = []string{"ws://perch.test"} },
		"has no host":       func(c *gossip.Config) { c.Join = []string{":7946"} },
		"advertise address": func(c *gossip.Config) { c.Advertise = "0.0.0.0:1" },
	} {
		cfg := gossip.Config{Listen: "127.0.0.1:0", Key: [32]byte{1}, Name: "a", Replica: &node{}}
		invalidate(&cfg)
		if _, err := gossip.Start(cfg); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected an error about %s", err, expected)
		}
	}
}
