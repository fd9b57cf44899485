// Package toxic puts toxiproxy between a test's client and its server.
package toxic

import (
	"strings"
	"testing"
	"time"

	"github.com/Shopify/toxiproxy/v2"
	"github.com/Shopify/toxiproxy/v2/toxics"
	"github.com/rs/zerolog"

	"github.com/perch/perch/test/fixture"
)

// Link is a TCP proxy with fault injection. Each fault returns a function that ends it.
type Link struct {
	URL string // ws://

	tb     testing.TB
	proxy  *toxiproxy.Proxy
	faults dynamicToxic
}

// NewLink leads a loopback port to a host:port until the test ends.
func NewLink(tb testing.TB, upstream string) *Link {
	tb.Helper()
	server := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
	l := &Link{tb: tb, proxy: toxiproxy.NewProxy(server, "link", "127.0.0.1:0", upstream)}
	// The dynamicToxic replaces a latency toxic, whose queue it needs.
	slot, err := l.proxy.Toxics.AddToxicJson(strings.NewReader(`{"type":"latency"}`))
	fixture.Check(tb, err)
	slot.Toxic = &l.faults
	l.faults.reset()
	fixture.Check(tb, l.proxy.Start())
	tb.Cleanup(l.proxy.Stop)
	l.URL = "ws://" + l.proxy.Listen
	return l
}

// Cut ends every connection and refuses new ones.
func (l *Link) Cut() (restore func()) {
	l.proxy.Stop()
	return func() {
		// Meanwhile some connection may have been lent the port.
		fixture.WaitUntil(l.tb, "the link listens again", func() bool { return l.proxy.Start() == nil })
	}
}

// Slow delays all that the server sends.
func (l *Link) Slow(by time.Duration) (restore func()) {
	return l.applyToxic(&toxics.LatencyToxic{Latency: by.Milliseconds()})
}

// Throttle limits the rate at which the server sends.
func (l *Link) Throttle(kilobytesPerSecond int64) (restore func()) {
	return l.applyToxic(&toxics.BandwidthToxic{Rate: kilobytesPerSecond})
}

// HalfOpen loses all that the server sends, and closes nothing until restore is called.
func (l *Link) HalfOpen() (restore func()) { return l.applyToxic(&toxics.TimeoutToxic{}) }

// Truncate ends each connection once the server has sent that much on it.
func (l *Link) Truncate(bytes int64) (restore func()) {
	return l.applyToxic(&toxics.LimitDataToxic{Bytes: bytes})
}

func (l *Link) applyToxic(toxic toxics.Toxic) (restore func()) {
	l.faults.set(toxic)
	return l.faults.reset
}
