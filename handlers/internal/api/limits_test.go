package api_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/api"
	"github.com/perch/perch/handlers/internal/inbound"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/testclient"
)

func TestUnfinishedBodiesShareOneAllowance(t *testing.T) {
	const room = 100_000
	messageBudget := inbound.New(nil, room)
	s := startNode(t, func(_ *edge.Config, c *api.Config) { c.MessageBudget = messageBudget })
	channel := s.openChannel()
	stalledConn := fixture.Must(net.Dial("tcp", s.Addr))
	defer stalledConn.Close()
	fixture.Must(fmt.Fprintf(stalledConn, "POST /v1/events HTTP/1.1\r\nHost: relay.example\r\nContent-Length: %d\r\n\r\n%*s", room, room-1, ""))
	fixture.WaitUntil(t, "the body is counted", func() bool { return room-messageBudget.Used() < 2*inbound.FreeMessageBytes })

	large := newNote(1, strings.Repeat("x", room/2))
	expectHeader(t, s.expectStatus(http.StatusServiceUnavailable, http.MethodPost, "/v1/events", large.JSON).header, "Retry-After", "2")
	s.expectStatus(http.StatusServiceUnavailable, http.MethodPost, "/v1/events", large.JSON, channel.bearer...)
	chunked := s.HTTP.Open(http.MethodPost, "/v1/events", io.MultiReader(strings.NewReader(large.JSON)))
	chunked.Body.Close()
	s.WaitForRefusals("no_room_for_message", 3)
	s.publishEvents(newNote(1, "small"))

	stalledConn.Close()
	whole := func() bool { return messageBudget.Used() == 0 }
	fixture.WaitUntil(t, "a dropped request holds nothing", whole)
	s.publishEvents(large)
	fixture.WaitUntil(t, "a finished request holds nothing", whole)
}

func TestResumingIsChargedForWhatItRepeatsAndCanBeTriedAgain(t *testing.T) {
	now := time.Now()
	s := startNode(t, func(c *edge.Config, _ *api.Config) {
		c.Now = func() time.Time { return now }
		c.Limits.NoRateLimit, c.Limits.RequestsPerSecond = false, 1 // 20 at once
	})
	first := s.openLiveStream(notes)
	resume := []string{"Last-Event-ID", first.lastID}
	e := newNote(1, strings.Repeat("x", 7*64<<10))
	s.publishEvents(e)
	first.expectEvents("", e)

	for range 2 { // each counts as 8 requests
		s.openSSE(notes, resume...).expectEvents("", e)
	}
	s.expectStatus(http.StatusTooManyRequests, http.MethodGet, notes, "", resume...)

	s.UpdateConfig(func(c *edge.Config) { c.Limits.NoRateLimit = true })
	s.openSSE(notes, resume...).expectEvents("", e)
}

func TestAMembersOnlyNodeGreetsAChannelThatHasNotSignedIn(t *testing.T) {
	member := fixture.Key(1)
	s := startNode(t, func(c *edge.Config, _ *api.Config) { c.Members = []nostr.PubKey{member.PubKey()} })
	anonymous := s.openChannel()
	s.postJSON("/v1/channel/auth", signChallenge(member, anonymous.expectMessage("auth")), anonymous.bearer...)
	s.postJSON("/v1/query", "{}", anonymous.bearer...)

	signedIn := s.openChannel(testclient.SignNIP98(member, http.MethodGet, s.HTTP.URL+"/v1/channel")...)
	s.postJSON("/v1/channel/query", "{}", signedIn.bearer...)
	signedIn.expectMessage("eose")
}
