package socket

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/gobwas/ws"
	"pgregory.net/rapid"

	"github.com/perch/perch/handlers/internal/inbound"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func TestALargeEventIsCopiedOnlyAChunkAtATime(t *testing.T) {
	e := newNote(someTime, newRandomText(1<<20))
	for _, f := range []frames{{}, {isMemoryShort: true}, {codec: newCodec(nil)}} {
		f.addEvent("s", e)
		for more := true; more; more = f.refill() {
			if len(f.bytes) > f.getChunkSize()*5/4 {
				t.Fatalf("the buffer holds %d bytes, where a chunk is %d", len(f.bytes), f.getChunkSize())
			}
		}
	}
}

func TestChunksOfEitherSizeAddUpToTheSameFrames(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		f := frames{isMemoryShort: rapid.Bool().Draw(t, "isMemoryShort")}
		var got, expected []byte
		for _, size := range rapid.SliceOfN(rapid.IntRange(0, 3*f.getChunkSize()), 1, 5).Draw(t, "sizes") {
			e := &nostr.Event{JSON: strings.Repeat("0123456", size)[:size]}
			expected = append(expected, ws.MustCompileFrame(ws.NewTextFrame([]byte(`["EVENT","s",`+e.JSON+`]`)))...)
			if f.addEvent("s", e); len(f.bytes) < f.getChunkSize() {
				continue
			}
			for more := true; more; more = f.refill() {
				got = append(got, f.bytes...)
			}
			f.bytes = nil
		}
		if !bytes.Equal(append(got, f.bytes...), expected) {
			t.Fatal("the frames differ")
		}
	})
}

// newIncompressibleEvents returns notes, newest first, that fill a socket with or without compression.
func newIncompressibleEvents() (events []*nostr.Event) {
	content := newRandomText(900 << 10)
	for i := range int64(6) {
		events = append(events, newNote(someTime-i, content))
	}
	return events
}

func TestLargeEventsArriveWholeThroughAFullSocket(t *testing.T) {
	events := newIncompressibleEvents()
	runOverTCPAndTLS(t, nodeOptions{}, func(t *testing.T, r *testNode) {
		r.CommitEvents(events...)
		for _, mode := range []websocket.CompressionMode{websocket.CompressionDisabled, websocket.CompressionNoContextTakeover} {
			c := r.dialWithCompression(mode)
			c.Sendf(`["REQ","s",{}]`)
			r.waitForFullSocket()
			for _, e := range events {
				if got := c.ReadMessage(); got != `["EVENT","s",`+e.JSON+`]` {
					t.Fatalf("an event of %d bytes came as %d", len(e.JSON), len(got))
				}
			}
			c.ExpectPrefix(`["EOSE","s"`)
		}
	})
}

func TestStalledReadersAreDroppedWhenMemoryIsShort(t *testing.T) {
	memory := fixture.NewMemory(fixture.MemoryAmple)
	r := startNode(t, nodeOptions{memory: memory})
	writer := r.dial()
	r.CommitEvents(newPaddedEvents(1, 50, 100<<10)...)
	stalled := []*rawClient{r.dialStalled(`{"kinds":[1]}`, false), r.dialStalled(fmt.Sprintf(`{"kinds":[%d]}`, ephemeral), true)}
	for _, e := range newPaddedEvents(ephemeral, 50, 100<<10) {
		writer.MustPublish(e)
	}

	if r.Memory().Root().Used() < 1<<20 {
		t.Errorf("the queued events are not charged to the node's budget, which has %d bytes", r.Memory().Root().Used())
	}
	memory.Store(fixture.MemoryShort)
	r.WaitForRefusals("holding_memory", 2)
	r.waitForConnections(1)
	fixture.WaitUntil(t, "the dropped queues are released", func() bool { return r.server.outputBudget.Used() == 0 })
	writer.MustPublish(newNote(someTime+1, "served on"))
	for _, c := range stalled {
		if _, err := io.Copy(io.Discard, c.in); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("the kernel kept a dropped reader's backlog, which ended with %v", err)
		}
	}
}

func TestAMessageHoldsItsAllowanceUntilItHasBeenDealtWith(t *testing.T) {
	large := `["REQ","s",{}` + strings.Repeat(" ", 200_000) + `]`
	for name, message := range map[string][]byte{
		"plain":      textFrame(large),
		"compressed": frame(ws.OpText, true, compressedBit, newCodec(nil).deflate(large, "")),
	} {
		t.Run(name, func(t *testing.T) {
			r := startNode(t, nodeOptions{})
			r.CommitEvents(newIncompressibleEvents()...)
			messageBudget, c := r.server.config.MessageBudget, r.dialRaw(offerDeflate)
			c.write(message)
			r.waitForFullSocket()
			if held := int(messageBudget.Used()); held < len(large)-inbound.FreeMessageBytes {
				t.Errorf("a message of %d bytes holds %d", len(large), held)
			}
			fixture.Check(t, c.conn.Close())
			fixture.WaitUntil(t, "it holds nothing", func() bool { return messageBudget.Used() == 0 })
		})
	}
}

func TestLargeMessagesAreRefusedWhileMemoryIsFull(t *testing.T) {
	memory := fixture.NewMemory(fixture.MemoryFull)
	r := startNode(t, nodeOptions{memory: memory})
	fixture.WaitUntil(t, "memory has been measured", r.Memory().IsFull)
	c, large := r.dial(), newNote(someTime, newRandomText(100_000))
	c.Sendf(`["EVENT",%s]`, large.JSON)
	c.ExpectPrefix(`["OK","%s",false,"rate-limited: `, large.ID)
	memory.Store(fixture.MemoryAmple)
	fixture.WaitUntil(t, "memory has been measured", func() bool { return !r.Memory().IsFull() })
	c.MustPublish(large)
}

func TestAnAnswerCountsAsWaitingFromWhenItAskedForTheSocket(t *testing.T) {
	r := startNode(t, nodeOptions{})
	reader := r.dial()
	r.waitForConnections(1)
	c, events := r.listConnections()[0], newIncompressibleEvents()
	var sending sync.WaitGroup
	defer sending.Wait()
	defer c.Abandon()
	sending.Go(func() { c.Stored("first", events, nil) })
	r.waitForFullSocket()
	sending.Go(func() { c.Stored("second", slices.Repeat(events, 10), nil) })
	fixture.WaitUntil(t, "the second answer waits", func() bool {
		c.outbox.mu.Lock()
		defer c.outbox.mu.Unlock()
		return c.outbox.waiterCount == 1
	})
	bothAsked := time.Now()

	for range len(events) + 1 {
		reader.ReadMessage()
	}
	r.waitForFullSocket()
	if since := c.Backlog().Since; since.IsZero() || since.After(bothAsked) {
		t.Errorf("the second answer has waited since %v, and counts from %v", bothAsked, since)
	}
}

func TestEventsGoOutUncompressedRatherThanWaitOrTakeScarceMemory(t *testing.T) {
	e, busy := newNote(someTime, newRandomText(5000)), newCodec(nil)
	for range cap(busy.slots) {
		busy.slots <- struct{}{}
	}
	var plain frames
	plain.addEvent("s", e)
	for name, f := range map[string]frames{"busy": {codec: busy}, "short of memory": {codec: newCodec(nil), isMemoryShort: true}} {
		if f.addEvent("s", e); !bytes.Equal(f.bytes, plain.bytes) {
			t.Errorf("%s: the event took %d bytes, expected the plain %d", name, len(f.bytes), len(plain.bytes))
		}
	}
}
