package socket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/gobwas/ws"
	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// dialStalled subscribes, reads the EOSE if one is awaited, and then never reads.
func (r *testNode) dialStalled(filter string, awaitEOSE bool) *rawClient {
	r.tb.Helper()
	c := r.dialRaw("")
	fixture.Check(r.tb, c.conn.(*net.TCPConn).SetReadBuffer(64<<10))
	c.write(textFrame(`["REQ","s",` + filter + `]`))
	if awaitEOSE {
		c.expect(ws.OpText, `["EOSE","s"`)
	}
	return c
}

// waitForFullSocket waits until some connection's write is waiting for its client.
func (r *testNode) waitForFullSocket() {
	r.tb.Helper()
	fixture.WaitUntil(r.tb, "a socket is full", func() bool {
		return slices.ContainsFunc(r.listConnections(), func(c *conn) bool { return c.outbox.writeTimer.rounds.Load() > 0 })
	})
}

func TestFiftyStalledReadersAreDroppedAndDelayNobody(t *testing.T) {
	const stalled = 50
	r := startNode(t, nodeOptions{limits: func(l *edge.Limits) { l.MaxLiveQueue = 1 << 20 }})
	for range stalled {
		r.dialStalled(`{}`, true)
	}
	healthy, writer := r.dial(), r.dial()
	healthy.ExpectQuery("s", `{}`)

	// Each event must arrive before the next is sent, so a flusher that waited
	// for a full socket would stop the test.
	content := strings.Repeat("x", 64<<10)
	for i := 0; r.CountRefusals("slow_reader") < stalled; i++ {
		if i == 200 {
			t.Fatalf("only %d readers were dropped after %d MiB", r.CountRefusals("slow_reader"), i/16)
		}
		e := fixture.Event(fixture.Key(1), ephemeral, someTime+int64(i), content)
		writer.MustPublish(e)
		healthy.ExpectEvents("s", e)
	}
	r.waitForConnections(2)
	healthy.ExpectIdle()
}

func TestReaderPastTheBoundSeesNoGapBeforeTheEnd(t *testing.T) {
	runOverTCPAndTLS(t, nodeOptions{limits: func(l *edge.Limits) { l.MaxLiveQueue = 256 << 10 }}, func(t *testing.T, r *testNode) {
		slow, writer := r.dial(), r.dial()
		slow.ExpectQuery("s", `{}`)
		// On a busy machine the flood may pass the bound before any of it is written.
		first := fixture.Event(fixture.Key(1), ephemeral, someTime, "")
		writer.MustPublish(first)
		slow.ExpectEvents("s", first)
		var sent []*nostr.Event
		for r.CountRefusals("slow_reader") == 0 && len(sent) < 500 {
			e := fixture.Event(fixture.Key(1), ephemeral, someTime+int64(len(sent)), strings.Repeat("x", 64<<10))
			writer.MustPublish(e)
			sent = append(sent, e)
		}
		got, code := slow.ReadUntilClose()
		// The close frame is lost if this test was too slow to make room for it.
		if len(got) >= len(sent) || (code != websocket.StatusPolicyViolation && code != -1) {
			t.Fatalf("got %d of %d events, and code %d", len(got), len(sent), code)
		}
		for i, message := range got {
			if !strings.Contains(message, sent[i].JSON) {
				t.Fatalf("message %d is not event %d", i, i)
			}
		}
	})
}

func TestStoredAnswerFarPastTheBoundWaitsForItsReader(t *testing.T) {
	events := newPaddedEvents(1, 100, 100<<10)
	runOverTCPAndTLS(t, nodeOptions{limits: func(l *edge.Limits) { l.MaxLiveQueue = 64 << 10 }}, func(t *testing.T, r *testNode) {
		r.CommitEvents(events...)
		c := r.dial()
		c.ExpectQuery("live", `{"kinds":[7]}`)
		c.Sendf(`["REQ","s",{"kinds":[1]}]`)
		r.waitForFullSocket()
		reaction := fixture.Event(fixture.Key(1), 7, someTime, "+")
		r.dial().MustPublish(reaction)

		next, sawLive := 0, false
		for next <= len(events) || !sawLive {
			switch got := c.ReadMessage(); {
			case got == `["EVENT","live",`+reaction.JSON+`]` && !sawLive:
				sawLive = true
			case next < len(events) && got == `["EVENT","s",`+events[next].JSON+`]`,
				next == len(events) && strings.HasPrefix(got, `["EOSE","s"`):
				next++
			default:
				t.Fatalf("after %d events came %.100s", next, got)
			}
		}
		c.ExpectIdle()
	})
}

func TestLoneEventLargerThanTheBoundIsDelivered(t *testing.T) {
	r := startNode(t, nodeOptions{limits: func(l *edge.Limits) { l.MaxLiveQueue = 1000 }})
	c, e := r.dial(), newNote(someTime, strings.Repeat("x", 5000))
	c.ExpectQuery("s", `{}`)
	r.dial().MustPublish(e)
	c.ExpectEvents("s", e)
}

func TestLiveEventsAndStoredAnswersShareASocketInOrder(t *testing.T) {
	runOverTCPAndTLS(t, nodeOptions{}, func(t *testing.T, r *testNode) {
		stored, live := newPaddedEvents(1, 20, 10_000), newPaddedEvents(ephemeral, 100, 100)
		r.CommitEvents(stored...)
		c, writer := r.dial(), r.dial()
		c.ExpectQuery("live", fmt.Sprintf(`{"kinds":[%d]}`, ephemeral))
		const requests = 20
		for i, e := range live {
			writer.MustPublish(e)
			if i%(len(live)/requests) == 0 {
				c.Sendf(`["REQ","s",{"kinds":[1]}]`)
			}
		}
		for nextLive, nextStored := 0, 0; nextLive < len(live) || nextStored < requests*(len(stored)+1); {
			switch got, i := c.ReadMessage(), nextStored%(len(stored)+1); {
			case nextLive < len(live) && got == `["EVENT","live",`+live[nextLive].JSON+`]`:
				nextLive++
			case i < len(stored) && got == `["EVENT","s",`+stored[i].JSON+`]`,
				i == len(stored) && strings.HasPrefix(got, `["EOSE","s"`):
				nextStored++
			default:
				t.Fatalf("after %d live and %d stored messages came %.100s", nextLive, nextStored, got)
			}
		}
	})
}

// runPingRound runs one round of pings on every connection.
func (r *testNode) runPingRound() {
	// A client has its handshake before its connection is watched.
	fixture.WaitUntil(r.tb, "every connection has started", func() bool { return r.countConnections() == len(r.listConnections()) })
	for _, c := range r.listConnections() {
		c.runPingRound()
	}
}

func TestPeerThatAnswersPingsStays(t *testing.T) {
	r := startNode(t, nodeOptions{Config: Config{PingInterval: 1000 * time.Hour}})
	c := r.dialRaw("")
	for range 5 * timeoutRounds {
		r.runPingRound()
		c.expect(ws.OpPing, "")
		// The pong to this ping shows that the relay has read the one before it.
		c.write(frame(ws.OpPong, true, 0, ""), frame(ws.OpPing, true, 0, ""))
		c.expect(ws.OpPong, "")
	}
}

func TestSilentPeerIsPingedAndThenDropped(t *testing.T) {
	r := startNode(t, nodeOptions{Config: Config{PingInterval: 1000 * time.Hour}})
	c := r.dialRaw("")
	r.runPingRound()
	c.expect(ws.OpPing, "")
	for range timeoutRounds {
		r.runPingRound()
	}
	r.WaitForRefusals("ping_timeout", 1)
	r.waitForConnections(0)
}

func TestOutputIsFlushedWhenTheFlushQueueIsFull(t *testing.T) {
	r := startNode(t, nodeOptions{})
	r.server.stopFlushers()
	r.server.flushers.Wait()
	r.server.flushQueue = nil // never has room
	c := r.dialRaw("")
	c.write(frame(ws.OpPing, true, 0, "payload"))
	c.expect(ws.OpPong, "payload")
}

func TestPingTimerDropsASilentPeer(t *testing.T) {
	r := startNode(t, nodeOptions{Config: Config{PingInterval: 50 * time.Millisecond}})
	// It answers no ping, since it never reads. A busy machine may drop it even before the handshake ends.
	if conn, _, err := websocket.Dial(fixture.NewContext(t), r.URL, nil); err == nil { //nolint:bodyclose // the library closes it
		t.Cleanup(func() { _ = conn.CloseNow() })
	}
	r.WaitForRefusals("ping_timeout", 1)
}

func TestPingsDoNotKeepAMessageUnfinished(t *testing.T) {
	r := startNode(t, nodeOptions{Config: Config{PingInterval: 1000 * time.Hour}})
	c := r.dialRaw("")
	c.write(frame(ws.OpText, false, 0, "["))
	for range timeoutRounds {
		r.runPingRound()
		c.expect(ws.OpPing, "")
		c.write(frame(ws.OpContinuation, false, 0, " "), frame(ws.OpPing, true, 0, ""))
		c.expect(ws.OpPong, "")
	}
	r.runPingRound()
	r.WaitForRefusals("ping_timeout", 1)
}

func TestReaderThatTakesNothingOfAStoredAnswerIsDropped(t *testing.T) {
	r := startNode(t, nodeOptions{Config: Config{PingInterval: 1000 * time.Hour}})
	r.CommitEvents(newPaddedEvents(1, 50, 100<<10)...)
	r.dialStalled(`{}`, false)
	r.waitForFullSocket()
	fixture.WaitUntil(t, "the reader is dropped", func() bool {
		r.runPingRound()
		return r.CountRefusals("write_timeout") == 1
	})
	r.waitForConnections(0)
}

func TestChurnLeavesNothingBehind(t *testing.T) {
	r := startNode(t, nodeOptions{Config: Config{PingInterval: 1000 * time.Hour}}) // no ping helps to notice a hang-up
	r.CommitEvents(newPaddedEvents(1, 20, 100<<10)...)
	before := goleak.IgnoreCurrent()
	ctx, e := fixture.NewContext(t), newNote(someTime, "")
	finalMessages := []string{probe, `["REQ","s",{}]`, `["COUNT","c",{}]`, `["NEG-OPEN","n",{},"61"]`, `["EVENT",` + e.JSON + `]`, `["FEED","f",""]`, `[`, `["CLOSE","s"]`}

	var clients errgroup.Group
	clients.SetLimit(16)
	for i := range 210 {
		clients.Go(func() error {
			conn, _, err := websocket.Dial(ctx, r.URL, nil) //nolint:bodyclose // the library closes it
			if err != nil {
				return err
			}
			defer conn.CloseNow() //nolint:errcheck // the point is to leave rudely
			if i%3 == 0 {         // leave with a subscription open, and nothing unread
				if err := conn.Write(ctx, websocket.MessageText, []byte(probe)); err != nil {
					return err
				}
				for got := []byte(nil); !strings.HasPrefix(string(got), `["EOSE"`); {
					if _, got, err = conn.Read(ctx); err != nil {
						return err
					}
				}
			}
			return conn.Write(ctx, websocket.MessageText, []byte(finalMessages[i%len(finalMessages)]))
		})
	}
	fixture.Check(t, clients.Wait())
	fixture.WaitUntil(t, "every connection is gone", func() bool { return r.countConnections() == 0 && goleak.Find(before) == nil })
}

func TestShutdownAnswersWritesInFlightAndSaysGoodbye(t *testing.T) {
	runOverTCPAndTLS(t, nodeOptions{}, func(t *testing.T, r *testNode) {
		c := r.dial()
		for _, e := range newPaddedEvents(1, 100, 0) {
			c.Sendf(`["EVENT",%s]`, e.JSON)
		}
		c.ExpectPrefix(`["OK"`)
		stopped := make(chan error, 1)
		go func() { stopped <- r.server.Shutdown(fixture.NewContext(t)) }()
		answers, code := c.ReadUntilClose()
		fixture.Check(t, <-stopped)
		if stored := r.Status().Store.Events; code != websocket.StatusGoingAway || 1+len(answers) != stored {
			t.Errorf("got code %d, and %d answers for %d stored events", code, 1+len(answers), stored)
		}
		r.HTTP.Get("").Expect(http.StatusServiceUnavailable)
	})
}

func TestShutdownCutsOffAStalledReaderWhenTimeIsUp(t *testing.T) {
	r := startNode(t, nodeOptions{})
	r.CommitEvents(newPaddedEvents(1, 50, 100<<10)...)
	r.dialStalled(`{}`, false)
	r.waitForFullSocket()
	over, cancel := context.WithCancel(t.Context())
	cancel()
	if err := r.server.Shutdown(over); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	r.waitForConnections(0)
}
