package api_test

import (
	"bufio"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/api"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/testclient"
)

const notes = "/v1/stream?kinds=1"

func quickHeartbeat(_ *edge.Config, c *api.Config) { c.Heartbeat = 20 * time.Millisecond }

// openLiveStream opens a stream that has no stored match.
func (s *testNode) openLiveStream(path string, headers ...string) *sseReader {
	s.t.Helper()
	l := s.openSSE(path, headers...)
	l.expectMessage("eose")
	return l
}

func TestAStreamSendsStoredMatchesThenEOSEThenLiveOnes(t *testing.T) {
	s := startNode(t, quickHeartbeat)
	stored, live := newNote(1, specialCharacters), newNote(2, specialCharacters)
	s.publishEvents(stored)
	stream := s.openSSE(notes)
	stream.expectEvents("", stored)
	if end := stream.expectMessage("eose"); !end.Complete || stream.retry == "" {
		t.Errorf("eose is %s, and retry %q", stream.data, stream.retry)
	}
	stream.waitForHeartbeat()
	s.publishEvents(fixture.Event(fixture.Key(1), 7, 3, "no match"), live)
	stream.expectEvents("", live)
}

func TestADroppedStreamResumesWithoutLossOrRepeats(t *testing.T) {
	s := startNode(t)
	events := []*nostr.Event{newNote(1, "read"), newNote(2, "written but lost"), newNote(3, "while away"), newNote(4, "after")}
	first := s.openLiveStream(notes)
	s.publishEvents(events[:2]...)
	first.expectEvents("", events[0])
	resume := first.disconnect()
	s.waitForStreams("detached", 1)
	s.publishEvents(events[2])

	second := s.openSSE(notes, resume...)
	s.publishEvents(events[3])
	second.expectEvents("", events[1:]...)
	s.waitForStreams("detached", 0)
}

func TestAResumptionDisplacesAConnectionThatStillLooksAlive(t *testing.T) {
	s := startNode(t)
	first := s.openLiveStream(notes)
	second := s.openSSE(notes, "Last-Event-ID", first.lastID)
	first.waitForEnd()
	e := newNote(1, "")
	s.publishEvents(e)
	second.expectEvents("", e)
}

func TestAStreamThatCannotResumeSaysResetAndReplays(t *testing.T) {
	e := newNote(1, "")
	for name, c := range map[string]struct {
		option option
		lastID func(*testNode, *sseReader) string
	}{
		"a made-up id":         {lastID: func(*testNode, *sseReader) string { return "7" }},
		"a message never sent": {lastID: func(_ *testNode, l *sseReader) string { return l.lastID + "0" }},
		"another filter's id":  {lastID: func(s *testNode, _ *sseReader) string { return s.openLiveStream("/v1/stream?kinds=7").lastID }},
		"a channel's id":       {lastID: func(s *testNode, _ *sseReader) string { return s.openChannel().lastID }},
		"another node's id":    {lastID: func(s *testNode, _ *sseReader) string { return startNode(s.t).openLiveStream(notes).lastID }},
		"after the grace period": {
			func(_ *edge.Config, c *api.Config) { c.Grace = time.Millisecond },
			func(s *testNode, l *sseReader) string {
				l.disconnect()
				s.waitForStreams("connected", 0)
				fixture.WaitUntil(s.t, "the session has ended", func() bool { return s.Status().Connections == 0 })
				return l.lastID
			},
		},
		"a message written long ago": {quickHeartbeat, func(s *testNode, l *sseReader) string {
			old := l.lastID
			s.publishEvents(e)
			l.expectEvents("", e)
			for range 5 {
				l.waitForHeartbeat()
			}
			return old
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := startNode(t, c.option)
			lastID := c.lastID(s, s.openLiveStream(notes))
			s.publishEvents(e)
			stream := s.openSSE(notes, "Last-Event-ID", lastID)
			stream.expectMessage("reset")
			stream.expectEvents("", e)
			stream.expectMessage("eose")
		})
	}
}

func TestDetachedStreamsAreBoundedInAllAndForEachAddress(t *testing.T) {
	s := startNode(t, func(_ *edge.Config, c *api.Config) { c.MaxDetached = 40 })
	abandoned := 0
	abandon := func(client string) []string {
		resume := s.openLiveStream(notes, "Test-Client", client).disconnect()
		abandoned++
		// A stream stops counting as connected before it takes its place in the line.
		fixture.WaitUntil(t, "the stream waits to be resumed", func() bool {
			return s.CountRefusals("too_many_detached")+s.GetMetric("perch_sse_streams", "detached") == abandoned
		})
		s.waitForStreams("connected", 0)
		return resume
	}
	oldest, second := abandon("192.0.2.1"), abandon("192.0.2.1")
	for range 50 {
		abandon("192.0.2.2")
	}
	s.waitForStreams("detached", 2+32)
	for i := range 7 {
		abandon(fmt.Sprintf("198.51.100.%d", i))
	}
	s.WaitForRefusals("too_many_detached", 50-32+1)
	s.waitForStreams("detached", 40)

	s.openSSE(notes, oldest...).expectMessage("reset")
	e := newNote(1, "")
	s.publishEvents(e)
	s.openSSE(notes, second...).expectEvents("", e)
}

func smallLiveQueue(c *edge.Config, _ *api.Config) { c.Limits.MaxLiveQueue = 1 << 20 }

func TestAStalledReaderIsCutOffAndCountedWhileAnotherMissesNothing(t *testing.T) {
	s := startNode(t, smallLiveQueue)
	stalled, healthy := s.withSmallWindow().openLiveStream(notes), s.openLiveStream(notes)
	for i := int64(1); s.CountRefusals("slow_reader") == 0; i++ {
		if i > 200 {
			t.Fatal("the stalled reader was never cut off")
		}
		e := newNote(i, strings.Repeat("x", 200_000))
		s.publishEvents(e)
		healthy.expectEvents("", e)
	}
	s.waitForStreams("connected", 1) // without the stalled one reading a byte
	s.openSSE(notes, stalled.disconnect()...).expectMessage("reset")
}

func TestAStoredAnswerFarPastTheLiveLimitWaitsForItsReader(t *testing.T) {
	s := startNode(t, smallLiveQueue)
	events := bulkyNotes(16, 450_000)
	s.publishEvents(events...)
	stream := s.withSmallWindow().openSSE(notes)
	live := newNote(100, "")
	s.publishEvents(live)
	stream.expectEvents("", events...)
	stream.expectMessage("eose")
	stream.expectEvents("", live)
}

func TestATemporaryRefusalReachesEventSourceAsAStream(t *testing.T) {
	s := startNode(t, slowRate)
	s.exhaustRateLimit("/v1/query")
	stream := s.openSSE(notes)
	if p := stream.expectMessage("unavailable"); p.Status != http.StatusTooManyRequests || stream.retry == "" || stream.lastID != "" {
		t.Errorf("got %s with retry %q and id %q", stream.data, stream.retry, stream.lastID)
	}
	stream.waitForEnd()
	s.expectStatus(http.StatusTooManyRequests, http.MethodGet, notes, "")
}

func TestShutdownEndsStreamsWhetherOrNotTheyAreBeingRead(t *testing.T) {
	s := startNode(t)
	s.publishEvents(bulkyNotes(16, 450_000)...)
	s.withSmallWindow().openSSE(notes)
	s.openLiveStream("/v1/stream?kinds=7").disconnect()
	idle := s.openChannel()

	s.Shutdown()
	idle.waitForEnd()
	s.openSSE("/v1/channel").expectMessage("unavailable")
	if n := s.Status().Connections; n != 0 {
		t.Errorf("%d sessions remain", n)
	}
}

func TestAStreamOutlivesItsHostsTimeoutsOnHTTP1AndHTTP2(t *testing.T) {
	t.Parallel()
	for _, http2 := range []bool{false, true} {
		s := startNode(t, func(_ *edge.Config, c *api.Config) { c.Heartbeat = 700 * time.Millisecond })
		host := httptest.NewUnstartedServer(s.handler)
		host.Config.ReadTimeout, host.Config.WriteTimeout = 500*time.Millisecond, 500*time.Millisecond
		host.Config.Protocols = new(http.Protocols)
		host.Config.Protocols.SetHTTP1(!http2)
		host.Config.Protocols.SetUnencryptedHTTP2(http2)
		host.Start()
		t.Cleanup(host.Close)
		client := &http.Client{Transport: &http.Transport{Protocols: host.Config.Protocols}, Timeout: 2 * fixture.Timeout}
		t.Cleanup(client.CloseIdleConnections)

		// The host's time-outs rightly apply until the stream is open, and a busy machine may miss them.
		stream := &sseReader{t: t}
		fixture.WaitUntil(t, "a stream has reached its EOSE", func() bool {
			response, err := client.Get(host.URL + notes)
			if err != nil {
				return false
			}
			t.Cleanup(func() { response.Body.Close() })
			stream.lines = bufio.NewReader(response.Body)
			for line := ""; err == nil && line != "event: eose\n"; {
				line, err = stream.lines.ReadString('\n')
			}
			return err == nil
		})
		stream.waitForHeartbeat()
		e := newNote(1, "")
		s.publishEvents(e)
		stream.expectEvents("", e)
	}
}

func TestARevokedMembersStreamAndFiltersAreClosedAndStayClosed(t *testing.T) {
	member := fixture.Key(1)
	s := startNode(t, func(c *edge.Config, _ *api.Config) { c.Members = []nostr.PubKey{member.PubKey()} })
	stream := s.openLiveStream(notes, testclient.SignNIP98(member, http.MethodGet, s.HTTP.URL+notes)...)
	beforeClosed := stream.lastID
	channel := s.openChannel(testclient.SignNIP98(member, http.MethodGet, s.HTTP.URL+"/v1/channel")...)
	id := s.openFilter(channel, "{}")

	s.UpdateConfig(func(c *edge.Config) { c.Members = []nostr.PubKey{fixture.Key(2).PubKey()} })
	if closed := channel.expectMessage("closed"); closed.FilterID != id || closed.Status != http.StatusForbidden {
		t.Errorf("the channel got %s", channel.data)
	}
	s.expectStatus(http.StatusForbidden, http.MethodPost, "/v1/query", "{}", channel.bearer...)

	stream.expectMessage("closed")
	stream.waitForEnd()
	s.expectStatus(http.StatusNoContent, http.MethodGet, notes, "", stream.disconnect()...)
	s.expectStatus(http.StatusUnauthorized, http.MethodGet, notes, "", "Last-Event-ID", beforeClosed)
}
