package soak_test

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

const (
	memoryLimit = 256 * mebibyte

	idleClients = 2000
	// The heavy traffic is four times the default cache of 85 MiB, in events of three sizes.
	bigEvents, bigSize       = 192, mebibyte - 1000
	mediumEvents, mediumSize = 6000, 20_000
	smallEvents, smallSize   = 30_000, 600
)

type load struct {
	name string
	do   func(*loadGenerator)
}

// heavyLoads run beside fifty stalled readers, and must cost no other client its connection.
var heavyLoads = []load{
	{"small events", func(c *loadGenerator) { c.publishEvents(smallEvents, smallSize, 32) }},
	{"medium events", func(c *loadGenerator) { c.publishEvents(mediumEvents, mediumSize, 32) }},
	{"1 MiB events", func(c *loadGenerator) { c.publishEvents(bigEvents, bigSize, 16) }},
	{"20 readers of it all", func(c *loadGenerator) { c.queryTopics(20) }},
}

// floods each ask for more than the whole memory, so that the node has to shed them.
var floods = []load{
	{"200 writers of 1 MiB", func(c *loadGenerator) { c.publishEvents(400, bigSize, 200) }},
	{"1,000 stalled readers", func(c *loadGenerator) { c.openStalledReaders(1000); c.publishEvents(bigEvents, bigSize, 4) }},
	{"500 readers of it all", func(c *loadGenerator) { c.queryTopics(500) }},
	{"500 deflate readers", func(c *loadGenerator) { c.readCompressed(500) }},
	{"500 readers of DMs", func(c *loadGenerator) { c.readDMs(500) }},
	{"2,000 stalled downloads", func(c *loadGenerator) { c.stallDownloads(2000) }},
	{"60 full live queues", func(c *loadGenerator) { c.fillQueues(60) }},
	{"200,000 subscriptions", func(c *loadGenerator) { c.openSubscriptions(1000, 200) }},
}

func skipUnlessMeasuring(t *testing.T) {
	if os.Getenv("PERCH_SOAK") == "" {
		t.Skip("set PERCH_SOAK to run")
	}
	if isRaceEnabled() {
		t.Skip("the race detector multiplies a node's memory")
	}
}

// startMemoryLimitedNode starts a node in 256 MiB, as are all that the test starts after it.
// The node learns its limit from GOMEMLIMIT, and is held to it by its peak
// resident memory, which is what a container's limit would end it for.
func startMemoryLimitedNode(t *testing.T, flags ...string) *loadGenerator {
	t.Setenv("GOMEMLIMIT", "256MiB")
	// Clients come from many addresses, so that the default rate limits can stay on.
	node := harness.StartProcess(t, slices.Concat(flags, []string{"--rate-limit", "on", "--trusted-proxy", "127.0.0.0/8"})...)
	return &loadGenerator{t: t, node: node, authURL: node.URL}
}

func TestANodeWithDefaultSettingsStaysWithin256MiB(t *testing.T) {
	skipUnlessMeasuring(t)
	for _, role := range []string{"standalone", "edge"} {
		t.Run(role, func(t *testing.T) {
			origin := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, getRandomText()) }))
			t.Cleanup(origin.Close)
			flags := []string{"--proxy-http", origin.URL}
			var archive *harness.Process
			if role == "edge" {
				archive = harness.StartProcess(t, "--cache-size", "2GiB")
				flags = append(flags, "--archive", archive.URL)
			}
			c := startMemoryLimitedNode(t, flags...)
			node := c.node
			c.authURL, c.perTopic = cmp.Or(archive, node).URL, smallEvents/trafficTopics-1
			c.publishDMs()
			idle := c.openIdleClients(idleClients)
			for _, l := range heavyLoads {
				c.openStalledReaders(50)
				if c.measureLoad(l); c.dropped.Load() > 0 {
					t.Errorf("%s: %d clients that did not stall were dropped", l.name, c.dropped.Load())
				}
			}
			if node.GetMetric("perch_store_memory_bytes") < 0.95*node.GetMetric("perch_store_budget_bytes") {
				t.Error("the traffic never filled the store")
			}
			for _, l := range floods {
				c.measureFlood(l.name, l.do)
				before := len(idle)
				if idle = slices.DeleteFunc(idle, func(s *testclient.Client) bool { return !s.IsConnected() }); len(idle) < before {
					t.Errorf("%s: %d idle clients were dropped", l.name, before-len(idle))
				}
			}
			node.Stop()
		})
	}
}

// measureFlood measures a flood, and requires service while its clients are still there.
func (c *loadGenerator) measureFlood(name string, flood func(*loadGenerator)) {
	c.measureLoad(load{name, flood})
	c.waitForService()
	c.closeConnections()
}

// measureLoad runs a load, and holds the node's peak since the last one against the limit.
func (c *loadGenerator) measureLoad(l load) {
	startedAt := time.Now()
	c.refused.Store(0)
	c.dropped.Store(0)
	l.do(c)
	peak := takePeakResident(c.t, c.node)
	c.t.Logf("%-24s %3.0f MiB at the peak, %6d requests refused or cut short, %4d clients dropped (%v)",
		l.name+":", peak/mebibyte, c.refused.Load(), c.dropped.Load(), time.Since(startedAt).Round(time.Second))
	if peak > memoryLimit {
		c.t.Errorf("%s: resident memory reached %.0f MiB", l.name, peak/mebibyte)
	}
}

// takePeakResident returns the node's peak, and starts it afresh.
func takePeakResident(t *testing.T, node *harness.Process) float64 {
	process, err := procfs.NewProc(node.PID())
	fixture.Check(t, err)
	status, err := process.NewStatus()
	fixture.Check(t, err)
	fixture.Check(t, os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", node.PID()), []byte("5"), 0))
	return float64(status.VmHWM)
}
