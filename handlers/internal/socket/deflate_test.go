package socket

import (
	"bytes"
	"encoding/hex"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"github.com/gobwas/ws"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// newRandomText returns text that shouldCompress no better than an event's keys do.
func newRandomText(size int) string {
	random := make([]byte, size/2)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random)
	return hex.EncodeToString(random)
}

func TestCompressedEventsArriveIntactUnderAnySubscription(t *testing.T) {
	runOverTCPAndTLS(t, nodeOptions{}, func(_ *testing.T, r *testNode) {
		events := []*nostr.Event{newNote(someTime, newRandomText(450_000)), newNote(someTime-1, strings.Repeat("é😀 ", 200)), newNote(someTime-2, "")}
		reader := r.dialWithCompression(websocket.CompressionContextTakeover)
		reader.ExpectQuery("live", `{}`)
		r.dialWithCompression(websocket.CompressionContextTakeover).MustPublish(events...)
		reader.ExpectEvents("live", events...)
		reader.ExpectQuery(strings.Repeat("😀", 64), `{}`, events...)
	})
}

func TestEventsAreCompressedOnlyByAgreementAndShortMessagesNever(t *testing.T) {
	for name, row := range map[string]struct {
		config Config
		offer  string
		agreed bool
	}{
		"offered":     {Config{}, offerDeflate, true},
		"not offered": {Config{}, "", false},
		"unreadable":  {Config{}, "Sec-WebSocket-Extensions: permessage-deflate; speed=max\r\n", false},
		"turned off":  {Config{NoCompression: true}, offerDeflate, false},
		"a window smaller than the compressor's": {
			Config{}, "Sec-WebSocket-Extensions: permessage-deflate; server_max_window_bits=10\r\n", false,
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := startNode(t, nodeOptions{Config: row.config})
			large, small := newNote(someTime, strings.Repeat("x", 3000)), newNote(someTime-1, "")
			r.CommitEvents(large, small)
			c := r.dialRaw(row.offer)
			answer := c.header.Get("Sec-WebSocket-Extensions")
			if agreed := strings.Contains(answer, "server_no_context_takeover") && strings.Contains(answer, "client_no_context_takeover"); agreed != row.agreed {
				t.Errorf("the handshake says %q", answer)
			}
			c.write(textFrame(`["REQ","s",{}]`))
			for _, e := range []*nostr.Event{large, small} {
				if h, payload := c.read(); h.Rsv1() != row.agreed || (len(payload) < len(e.JSON)) != row.agreed {
					t.Errorf("an event of %d bytes came as %+v", len(e.JSON), h)
				}
			}
			c.expect(ws.OpText, `["EOSE","s"`)
		})
	}
}

func TestFloodOfPaddingEndsTheConnection(t *testing.T) {
	r := startNode(t, withLongCloseTimeouts(nodeOptions{limits: func(l *edge.Limits) { l.NoRateLimit, l.RequestsPerSecond = false, 1 }}))
	bomb := newCodec(nil).deflate(`["CLOSE","s"`+strings.Repeat(" ", 10_000), `]`)
	c := r.dialRaw(offerDeflate)
	c.write(bytes.Repeat(frame(ws.OpText, true, compressedBit, bomb), 2000))
	c.expectClose(1008)
}

func TestRememberedCompressionStaysInItsBudget(t *testing.T) {
	c := newCodec(nil)
	json := newRandomText(1 << 20)
	for i := range 20 {
		c.getEventTail(&nostr.Event{ID: nostr.ID{byte(i)}, JSON: json})
	}
	held := 0
	for _, tail := range c.tails.Values() {
		held += len(tail)
	}
	if held > tailBudget || held < tailBudget/2 {
		t.Errorf("%d bytes are held under a budget of %d", held, tailBudget)
	}
}

func TestOneIDWithTwoSignaturesIsCompressedTwice(t *testing.T) {
	c := newCodec(nil)
	first := newNote(someTime, newRandomText(1000))
	second := *first
	second.JSON = first.JSON[:len(first.JSON)-130] + newRandomText(128) + `"}`
	for _, e := range []*nostr.Event{first, &second} {
		m := message{payload: []byte(c.getEventTail(e))}
		fixture.Check(t, c.inflate(&m, 1<<20))
		if string(m.payload) != e.JSON+"]" {
			t.Errorf("got %s, expected %s]", m.payload, e.JSON)
		}
	}
}

// BenchmarkEncodeEvent reports the time and the bytes for one published event.
func BenchmarkEncodeEvent(b *testing.B) {
	events := fixture.RealEvents(b)
	run := func(name string, c *codec, forget bool) {
		b.Run(name, func(b *testing.B) {
			f, n, size := frames{codec: c}, 0, 0
			for ; b.Loop(); n++ {
				if forget && n%len(events) == 0 {
					c.tails.Purge()
				}
				f.bytes = f.bytes[:0]
				f.addEvent("subscription", events[n%len(events)])
				size += len(f.bytes)
			}
			b.ReportMetric(float64(size)/float64(n), "wire-B/op")
		})
	}
	run("plain", nil, false)
	run("deflate/first", newCodec(nil), true)
	run("deflate/again", newCodec(nil), false)
}
