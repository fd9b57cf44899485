package socket

import (
	"fmt"
	"testing"
	"time"

	"github.com/gobwas/ws"

	"github.com/perch/perch/test/fixture"
)

// BenchmarkHit is a request for one id and its answer, over loopback. The
// client allocates nothing, so the allocations reported are the relay's.
func BenchmarkHit(b *testing.B) {
	r := startNode(b, nodeOptions{})
	e := newNote(someTime, newRandomText(400))
	r.CommitEvents(e)
	c := r.dialRaw("")
	fixture.Check(b, c.conn.SetDeadline(time.Time{}))
	request := textFrame(fmt.Sprintf(`["REQ","s",{"ids":["%s"]}]`, e.ID))
	scratch := make([]byte, ws.MaxHeaderSize)

	b.ReportAllocs()
	for b.Loop() {
		_, err := c.conn.Write(request)
		for ended := false; err == nil && !ended; {
			var h ws.Header
			if h, err = ws.ReadHeaderBuffer(c.in, scratch); err == nil {
				payload, _ := c.in.Peek(int(h.Length))
				ended = len(payload) > 6 && string(payload[:6]) == `["EOSE`
				_, err = c.in.Discard(int(h.Length))
			}
		}
		if err != nil {
			b.Fatal(err)
		}
	}
}
