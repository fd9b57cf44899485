package toxic_test

import (
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/suites/toxic"
)

func TestEachFaultAppliesUntilRestored(t *testing.T) {
	const greeting = "0123456789"
	server := fixture.Must(net.Listen("tcp", "127.0.0.1:0"))
	defer server.Close()
	link := toxic.NewLink(t, server.Addr().String())
	// receive returns the bytes that arrive, and how long that took.
	receive := func() (string, time.Duration) {
		downstream := fixture.Must(net.Dial("tcp", strings.TrimPrefix(link.URL, "ws://")))
		defer downstream.Close()
		upstream, startedAt := fixture.Must(server.Accept()), time.Now()
		fixture.Must(io.WriteString(upstream, greeting))
		upstream.Close()
		fixture.Check(t, downstream.SetDeadline(startedAt.Add(fixture.Timeout)))
		received, err := io.ReadAll(downstream)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal("the connection did not end")
		}
		return string(received), time.Since(startedAt)
	}
	for name, c := range map[string]struct {
		fault       func() (restore func())
		received    string
		minDuration time.Duration
	}{
		"slow":      {func() func() { return link.Slow(50 * time.Millisecond) }, greeting, 50 * time.Millisecond},
		"throttled": {func() func() { return link.Throttle(1) }, greeting, 10 * time.Millisecond},
		"half-open": {link.HalfOpen, "", 0},
		"truncated": {func() func() { return link.Truncate(4) }, greeting[:4], 0},
	} {
		restore := c.fault()
		if received, took := receive(); received != c.received || took < c.minDuration {
			t.Errorf("%s: received %q after %v", name, received, took)
		}
		restore()
		if received, _ := receive(); received != greeting {
			t.Errorf("no longer %s: received %q", name, received)
		}
	}
}
