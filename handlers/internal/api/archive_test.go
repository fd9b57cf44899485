package api_test

import (
	"net/http"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers"
	"github.com/perch/perch/handlers/internal/api"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
)

// startEdge returns an edge with a cold cache, in front of a perch archive that stores events.
func startEdge(t *testing.T, events ...*nostr.Event) (s *testNode, stopArchive func()) {
	archive := harness.StartEmbedded(t, edge.Config{})
	archive.Serve(handlers.New(archive.Node, handlers.Config{}))
	for _, e := range events {
		archive.HTTP.Post("/v1/events", e.JSON).Expect(http.StatusOK)
	}
	s = startNode(t, func(c *edge.Config, _ *api.Config) { c.Archives = []edge.ArchiveConfig{{URL: archive.URL}} })
	archive.UpdateConfig(func(c *edge.Config) { c.AcceptAuthFor = []string{s.URL} })
	return s, archive.Stop
}

func TestAnEdgeSaysWhetherItHitAndSharesOnlyCompleteAnswers(t *testing.T) {
	e := newNote(1, "")
	s, stopArchive := startEdge(t, e)
	for _, status := range []string{"perch; fwd=miss", "perch; hit"} {
		r := s.getJSON("/v1/query?kinds=1")
		expectEqualEvents(t, r.Events, e)
		expectHeader(t, r.header, "Cache-Status", status)
		expectHeader(t, r.header, "Cache-Control", "public, max-age=0, s-maxage=10, must-revalidate")
	}
	s.expectStatus(http.StatusNotFound, http.MethodGet, "/v1/events/"+newNote(2, "").ID.String(), "")

	stopArchive()
	var r jsonResponse
	fixture.WaitUntil(t, "the edge knows that its archive is away", func() bool {
		r = s.getJSON("/v1/query?kinds=1")
		return !r.Complete
	})
	expectEqualEvents(t, r.Events, e)
	expectHeader(t, r.header, "Cache-Control", "no-store")
	unknown := newNote(3, "")
	expectHeader(t, s.expectStatus(http.StatusServiceUnavailable, http.MethodGet, "/v1/events/"+unknown.ID.String(), "").header, "Retry-After", "2")
	s.expectStatus(http.StatusServiceUnavailable, http.MethodPost, "/v1/events", unknown.JSON)
}

func TestAChannelAnswersFromTheCacheAndCarriesWhatTheArchiveAdds(t *testing.T) {
	cached, missing, live := newNote(2, ""), newNote(1, "", []string{"title", "long"}), newNote(3, "")
	s, _ := startEdge(t, cached, missing)
	s.getJSON("/v1/events/" + cached.ID.String())

	channel := s.openChannel()
	r := s.postJSON("/v1/channel/query?full=1", `{"kinds":[1]}`, channel.bearer...)
	expectEqualEvents(t, r.Events, cached)
	channel.expectEvents(r.FilterID, missing)
	if end := channel.expectMessage("eose"); r.Complete || !end.Complete {
		t.Errorf("the answer was %s, and eose %s", r.body, channel.data)
	}
	s.publishEvents(live)
	channel.expectEvents(r.FilterID, live)
	expectEqualEvents(t, s.getJSON("/v1/query?kinds=1&tag.title=long").Events, missing)
}

func TestAnArchivesChallengeIsAnsweredThroughAChannel(t *testing.T) {
	owner := fixture.Key(2)
	wrap := newGiftWrap(owner, 1)
	s, _ := startEdge(t, wrap)
	const wraps = `{"kinds":[1059]}`
	channel := s.openChannel()
	first := s.postJSON("/v1/channel/query", wraps, channel.bearer...)
	challenge := channel.expectMessage("auth")
	if closed := channel.expectMessage("closed"); closed.FilterID != first.FilterID || closed.Status != http.StatusUnauthorized {
		t.Fatalf("got %s", channel.data)
	}
	s.postJSON("/v1/channel/auth", signChallenge(owner, challenge), channel.bearer...)

	channel.expectEvents(s.postJSON("/v1/channel/query", wraps, channel.bearer...).FilterID, wrap)
	expectEqualEvents(t, s.postJSON("/v1/query", wraps, channel.bearer...).Events, wrap)
	s.expectStatus(http.StatusUnauthorized, http.MethodPost, "/v1/query", wraps)
	expectEqualEvents(t, s.getJSON("/v1/query").Events)
}
