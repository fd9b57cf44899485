package edge_test

import (
	"net/netip"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestOneAddressCannotTakeAllWaitingMisses(t *testing.T) {
	const missCount, subscriptionsPerClient = 8400, 200
	expected := makeNote(alice, baseTime, "")
	archive, node, _ := startArchiveEdgeAndClient(t, edge.Config{Limits: edge.DefaultLimits()}, mockrelay.Options{}, expected)
	isReleased := make(chan struct{})
	release := sync.OnceFunc(func() { close(isReleased) })
	defer release()
	archive.OnRequest(nil, func(r mockrelay.Request) {
		if r.Filters[0].Extra != "" {
			<-isReleased
		}
	})
	var clients []*client
	for i := range missCount {
		if i%subscriptionsPerClient == 0 {
			clients = append(clients, connect(t, node))
		}
		fixture.Check(t, clients[len(clients)-1].Subscribe(strconv.Itoa(i), []nostr.Filter{fixture.Filter(`{"search":"blocked"}`)}))
	}
	last := clients[len(clients)-1]
	last.waitUntil("misses are shed", func() bool { return len(last.ends) > 0 })
	other := fixture.Must(node.Open(netip.MustParseAddr("127.0.0.2"), nil))
	time.AfterFunc(50*time.Millisecond, release) // a shed miss returns at once; an admitted one may queue at the archive
	answer := fixture.Must(other.Query(fixture.NewContext(t), []nostr.Filter{byAuthor(alice)}))
	expectEvents(t, answer.Events, expected)
}

// blockingSink blocks in Stored until isReleased is closed.
type blockingSink struct {
	sink
	isBlocked, isReleased chan struct{}
}

func (s blockingSink) Stored(sub string, events []*nostr.Event, end *edge.End) {
	close(s.isBlocked)
	<-s.isReleased
	s.sink.Stored(sub, events, end)
}

func TestClosedFollowsAStoredAnswerThatIsBeingSent(t *testing.T) {
	cfg := edge.Config{DataDir: t.TempDir()}
	node := startNode(t, cfg)
	c := connect(t, node)
	blocking := blockingSink{sink{c}, make(chan struct{}), make(chan struct{})}
	session := fixture.Must(node.Open(netip.MustParseAddr("127.0.0.1"), blocking))
	var subscribing sync.WaitGroup
	defer subscribing.Wait()
	subscribing.Go(func() { fixture.Check(t, session.Subscribe("s", []nostr.Filter{byAuthor(alice)})) })
	<-blocking.isBlocked
	cfg.Members = []nostr.PubKey{}
	fixture.Check(t, node.Reload(cfg))
	c.withLock(func() {
		if len(c.refusals) > 0 {
			t.Error("CLOSED was sent before the end of the stored answer")
		}
	})
	close(blocking.isReleased)
	c.waitUntil("CLOSED is sent", func() bool { return len(c.refusals) > 0 })
}
