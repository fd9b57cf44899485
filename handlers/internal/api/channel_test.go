package api_test

import (
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/api"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// openFilter opens a filter that the cache answers in full, and returns its id.
func (s *testNode) openFilter(channel *sseReader, filter string) string {
	s.t.Helper()
	id := s.postJSON("/v1/channel/query", filter, channel.bearer...).FilterID
	if end := channel.expectMessage("eose"); end.FilterID != id || !end.Complete {
		s.t.Fatalf("filter %s ended with %s", id, channel.data)
	}
	return id
}

func TestAChannelCarriesOnlyWhatTheAnswerLackedUntilAFilterIsEnded(t *testing.T) {
	s := startNode(t)
	s.publishEvents(newNote(1, "in the answer"))
	channel := s.openChannel()
	first, second := s.openFilter(channel, `{"kinds":[1]}`), s.openFilter(channel, `{"kinds":[7]}`)

	live, reaction := newNote(2, specialCharacters), fixture.Event(fixture.Key(1), 7, 3, "+")
	s.publishEvents(live)
	channel.expectEvents(first, live)

	s.expectStatus(http.StatusNoContent, http.MethodDelete, "/v1/channel/filters/"+first, "", channel.bearer...)
	s.publishEvents(newNote(4, "too late"), reaction)
	channel.expectEvents(second, reaction)
	s.expectStatus(http.StatusNotFound, http.MethodDelete, "/v1/channel/filters/"+first, "", channel.bearer...)
	s.expectStatus(http.StatusNotFound, http.MethodDelete, "/v1/channel/filters/"+second, "", s.openChannel().bearer...)
}

func TestAnEventPublishedDuringAChannelQueryArrivesExactlyOnce(t *testing.T) {
	s := startNode(t)
	channel := s.openChannel()
	events := bulkyNotes(60, 0)
	var publishing sync.WaitGroup
	publishing.Go(func() { s.publishEvents(events...) })
	got := map[string][]nostr.ID{}
	for range 30 {
		r := s.postJSON("/v1/channel/query", `{"kinds":[1]}`, channel.bearer...)
		got[r.FilterID] = r.IDs
	}
	publishing.Wait()
	last := newNote(100, "last")
	s.publishEvents(last)
	for open := len(got); open > 0; {
		if name, m := channel.next(); name == "message" && m.Event.ID == last.ID {
			open--
		} else if name == "message" {
			got[m.FilterID] = append(got[m.FilterID], m.Event.ID)
		}
	}
	expected := slices.SortedFunc(slices.Values(fixture.IDs(events)), nostr.ID.Compare)
	for id, ids := range got {
		if slices.SortFunc(ids, nostr.ID.Compare); !slices.Equal(ids, expected) {
			t.Errorf("filter %s got %d events, expected each of %d once", id, len(ids), len(expected))
		}
	}
}

func TestADroppedChannelKeepsItsTokenAndItsFilters(t *testing.T) {
	s := startNode(t)
	channel := s.openChannel()
	first := s.openFilter(channel, `{"kinds":[1]}`)
	resume := channel.disconnect()
	s.waitForStreams("detached", 1)
	second := s.postJSON("/v1/channel/query", `{"kinds":[7]}`, channel.bearer...).FilterID
	e := newNote(1, "")
	s.publishEvents(e)

	resumed := s.openSSE("/v1/channel", resume...)
	if end := resumed.expectMessage("eose"); end.FilterID != second {
		t.Errorf("got %s", resumed.data)
	}
	resumed.expectEvents(first, e)
}

func TestAChannelThatCannotResumeSaysResetAndItsOldTokenIsDead(t *testing.T) {
	s := startNode(t)
	old := s.openChannel()
	fresh := s.openSSE("/v1/channel", "Last-Event-ID", old.lastID+"9")
	fresh.expectMessage("reset")
	s.postJSON("/v1/query", "{}", "Authorization", "Bearer "+fresh.expectMessage("token").Token)
	if r := s.expectStatus(http.StatusUnauthorized, http.MethodPost, "/v1/channel/query", "{}", old.bearer...); strings.Contains(r.body, old.bearer[1][len("Bearer "):]) {
		t.Errorf("the refusal repeats the token: %s", r.body)
	}
}

func TestAStreamsIDIsNoChannelToken(t *testing.T) {
	s := startNode(t)
	id := s.openLiveStream(notes).lastID
	s.expectStatus(http.StatusUnauthorized, http.MethodPost, "/v1/channel/query", "{}", "Authorization", "Bearer "+id[:strings.LastIndex(id, ".")])
	s.expectStatus(http.StatusBadRequest, http.MethodGet, notes, "", s.openChannel().bearer...)
}

func TestEndingAFilterMakesRoomForAnother(t *testing.T) {
	s := startNode(t, func(c *edge.Config, _ *api.Config) { c.Limits.MaxSubscriptions = 1 })
	channel := s.openChannel()
	id := s.openFilter(channel, "{}")
	response := s.HTTP.Open(http.MethodPost, "/v1/channel/query", strings.NewReader("{}"), channel.bearer...)
	response.Body.Close()
	if response.StatusCode/100 != 4 {
		t.Errorf("a filter past the limit got status %d", response.StatusCode)
	}
	s.expectStatus(http.StatusNoContent, http.MethodDelete, "/v1/channel/filters/"+id, "", channel.bearer...)
	s.openFilter(channel, "{}")
}

func TestAnAnsweredChallengeMakesTheTokenAuthoriseReadsAndWrites(t *testing.T) {
	s := startNode(t)
	owner := fixture.Key(1)
	stored, live, protected := newGiftWrap(owner, 1), newGiftWrap(owner, 2), newNote(3, "", []string{"-"})
	s.publishEvents(stored)
	const wraps = `{"kinds":[1059]}`
	channel := s.openChannel()
	s.expectStatus(http.StatusUnauthorized, http.MethodPost, "/v1/channel/query", wraps, channel.bearer...)
	challenge := channel.expectMessage("auth")

	wrong := payload{Relay: challenge.Relay, Challenge: "another"}
	if r := s.expectStatus(http.StatusUnauthorized, http.MethodPost, "/v1/channel/auth", signChallenge(owner, wrong), channel.bearer...); *r.Accepted {
		t.Errorf("the wrong challenge: %s", r.body)
	}
	s.expectStatus(http.StatusUnauthorized, http.MethodPost, "/v1/channel/auth", signChallenge(owner, challenge), s.openChannel().bearer...)
	s.postJSON("/v1/channel/auth", signChallenge(owner, challenge), channel.bearer...)

	expectEqualEvents(t, s.postJSON("/v1/query", wraps, channel.bearer...).Events, stored)
	expectHeader(t, s.getJSON("/v1/events/"+stored.ID.String(), channel.bearer...).header, "Cache-Control", "private, no-store")
	s.postJSON("/v1/events", protected.JSON, channel.bearer...)
	id := s.openFilter(channel, wraps)
	s.publishEvents(newGiftWrap(fixture.Key(2), 4), live)
	channel.expectEvents(id, live)

	s.expectStatus(http.StatusUnauthorized, http.MethodPost, "/v1/query", wraps, s.openChannel().bearer...)
}
