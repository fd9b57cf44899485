package admin_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/btcsuite/btcd/btcutil/bech32"

	"github.com/perch/perch/finder"
	"github.com/perch/perch/gossip"
	"github.com/perch/perch/handlers/internal/admin"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/gossiptest"
)

func encodeKey(t *testing.T, prefix string, key [32]byte) string {
	t.Helper()
	text, err := bech32.EncodeFromBase256(prefix, key[:])
	if err != nil {
		t.Fatal(err)
	}
	return text
}

func TestAMissIsExplainedBeforeItBecomesAHit(t *testing.T) {
	note := fixture.Event(alice, 1, baseTime, "hello")
	s := serveAdmin(startEdge(t, note), admin.Config{})
	s.HTTP.Post("/explain", formatAuthorFilter(alice)).Expect(http.StatusOK, `"hit":false`, "not covered", `"cache":"miss"`, note.JSON)
	s.HTTP.Post("/explain", formatAuthorFilter(alice)).Expect(http.StatusOK, `"hit":true`, `"cache":"hit"`, `"complete":true`, note.JSON)
	s.HTTP.Post("/explain", formatAuthorFilter(bob)).Expect(http.StatusOK, `"events":[]`)
	s.HTTP.Get("/status").Expect(http.StatusOK, `"connections":0`)
}

func TestAFilterRunsWithAnonymousPermissions(t *testing.T) {
	s := serveAdmin(startStandalone(t), admin.Config{})
	message := fixture.Event(alice, 4, baseTime, "for bob alone", []string{"p", bob.PubKey().String()})
	s.CommitEvents(message, fixture.Event(alice, 1, baseTime, "for all"))
	s.HTTP.Post("/explain", formatAuthorFilter(alice)).Expect(http.StatusOK, "for all").ExpectAbsent("for bob alone")
	s.HTTP.Post("/explain", `{"kinds":[4]}`).Expect(http.StatusOK, `"refusal":"auth-required:`).ExpectAbsent("for bob alone")
}

func TestAWideAnswerIsCountedWholeAndShownInPart(t *testing.T) {
	var notes []*nostr.Event
	for i := range int64(60) {
		notes = append(notes, fixture.Event(alice, 1, baseTime-i, ""))
	}
	var got struct {
		Answer struct {
			Count  int
			Events []*nostr.Event
		}
	}
	serveAdmin(startEdge(t, notes...), admin.Config{}).HTTP.Post("/explain", formatAuthorFilter(alice)).Expect(http.StatusOK).DecodeJSON(&got)
	if got.Answer.Count != 60 || !slices.Equal(fixture.IDs(got.Answer.Events), fixture.IDs(notes[:50])) {
		t.Errorf("got %d events of %d, expected the newest 50 of 60", len(got.Answer.Events), got.Answer.Count)
	}
}

func TestAPurgeDropsWhatItNamesAndNothingElse(t *testing.T) {
	events := []*nostr.Event{fixture.Event(alice, 1, baseTime, ""), fixture.Event(alice, 1, baseTime+1, ""), fixture.Event(bob, 1, baseTime, "")}
	s := serveAdmin(startEdge(t, events...), admin.Config{})
	for body, dropped := range map[string][]*nostr.Event{
		fmt.Sprintf(`{"ids":[%q]}`, strings.ToUpper(events[1].ID.String())): events[1:2],
		formatAuthorFilter(bob): events[2:],
		fmt.Sprintf(`{"authors":[%q]}`, encodeKey(t, "npub", alice.PubKey())): events[:2],
		`{"everything":true}`: events,
	} {
		s.HTTP.Post("/explain", `{"kinds":[1]}`).Expect(http.StatusOK, `"cache":"miss"`, `"count":3`)
		s.HTTP.Post("/purge", body).Expect(http.StatusOK, fmt.Sprintf(`{"purged":%d}`, len(dropped)))
		for _, e := range events {
			if cached := s.Explain(new(nostr.ByIDs(e.ID))).Held == 1; cached == slices.Contains(dropped, e) {
				t.Errorf("after %s, event %s is cached: %v", body, e.ID, cached)
			}
		}
	}
}

func TestBadRequestsAreRefusedByCauseAndPurgeNothing(t *testing.T) {
	s := serveAdmin(startEdge(t, fixture.Event(alice, 1, baseTime, "")), admin.Config{})
	s.HTTP.Post("/explain", formatAuthorFilter(alice)).Expect(http.StatusOK)
	nsec := encodeKey(t, "nsec", fixture.Scalar(1))
	for body, cause := range map[string]string{
		``:                                "expected",
		`{}`:                              "exactly one",
		`null`:                            "exactly one",
		`{"ids":[]}`:                      "exactly one",
		`{"everything":"yes"}`:            "everything",
		`{"everything":true} {}`:          "after top-level value",
		`{"everything":true,"kinds":[1]}`: "kinds",
		`{"ids":["` + nsec + `"]}`:        "id 1",
		`{"authors":["` + alice.PubKey().String() + `","` + nsec + `"]}`:    "author 2: expected an npub",
		`{"everything":true,"authors":["` + alice.PubKey().String() + `"]}`: "exactly one",
	} {
		s.HTTP.Post("/purge", body).Expect(http.StatusBadRequest, cause).ExpectAbsent(nsec[5:20])
	}
	requestRoute(s, "GET /purge", `{"everything":true}`).Expect(http.StatusMethodNotAllowed)
	s.HTTP.Post("/explain", `{"kinds":["one"]}`).Expect(http.StatusBadRequest, "kinds")
	s.HTTP.Post("/explain", strings.Repeat(" ", s.Limits().MaxMessage+1)).Expect(http.StatusRequestEntityTooLarge, "max-message")
	s.HTTP.Get("/candidates?limit=-1").Expect(http.StatusBadRequest, "limit")
	if s.Status().Store.Events != 1 {
		t.Error("a refused purge took effect")
	}
	serveAdmin(startStandalone(t), admin.Config{}).HTTP.Post("/purge", `{"everything":true}`).Expect(http.StatusBadRequest, "only copy")
}

func TestStatusTellsWhatWasServedAndFetched(t *testing.T) {
	note := fixture.Event(alice, 1, baseTime, "hello")
	s := startEdge(t, note)
	cluster := s.JoinCluster(new(gossiptest.Network), "alone")
	serveAdmin(s, admin.Config{Members: cluster.Members})
	for range 3 {
		s.HTTP.Post("/explain", formatAuthorFilter(alice)).Expect(http.StatusOK)
	}
	s.HTTP.Get("/status").Expect(http.StatusOK, `"role":"edge"`, `"feed_up":true`, `"members":[]`,
		`"hit":2`, `"miss":1`, `"served_events":3`, `"fetched_events":1`, fmt.Sprintf(`"served_bytes":%d`, 3*len(note.JSON)), `"count":3}]`)
	s.Drain()
	s.HTTP.Get("/status").Expect(http.StatusOK, `"not_ready":"the node is shutting down"`)

	serveAdmin(startStandalone(t), admin.Config{}).HTTP.Get("/status").
		Expect(http.StatusOK, `"role":"standalone"`, `"archives":[]`, `"members":null`)
	serveAdmin(startEdge(t), admin.Config{Members: func() []gossip.Member { return []gossip.Member{{Name: "peer", Lag: 7}} }}).HTTP.Get("/status").Expect(http.StatusOK, `"name":"peer"`, `"lag":7`)
}

func TestCandidatesComeBestFirstUpToALimit(t *testing.T) {
	s := serveAdmin(startStandalone(t), admin.Config{})
	s.HTTP.Get("/candidates").Expect(http.StatusOK, "[]")
	s = serveAdmin(startStandalone(t), admin.Config{Candidates: func() []finder.Candidate {
		return []finder.Candidate{{URL: "wss://best.example"}, {URL: "wss://next.example"}}
	}})
	s.HTTP.Get("/candidates").Expect(http.StatusOK, `[{"url":"wss://best.example"`, "next.example")
	limited := s.HTTP.Get("/candidates?limit=1").Expect(http.StatusOK, "best.example")
	limited.ExpectAbsent("next.example")
	if total := limited.Header.Get("X-Total-Count"); total != "2" {
		t.Errorf("X-Total-Count is %q, expected 2", total)
	}
}

func TestTheMetricsHandlerOffersNoAction(t *testing.T) {
	s := serveAdmin(startEdge(t, fixture.Event(alice, 1, baseTime, "")), admin.Config{})
	s.HTTP.Post("/explain", formatAuthorFilter(alice)).Expect(http.StatusOK)
	server := httptest.NewServer(admin.Metrics(s.Registry))
	defer server.Close()
	s.HTTP.URL = server.URL
	s.HTTP.Post("/purge", `{"everything":true}`)
	s.HTTP.Get("/metrics", "Host", "any.name.example").Expect(http.StatusOK, "perch_store_events 1")
}
