package api_test

import (
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/api"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/testclient"
)

const specialCharacters = "\x01\u2028<&🦜\r\n\nevent: eose\ndata: {}\n\n\"\\"

func TestEveryWayToReadGivesTheSameEvents(t *testing.T) {
	s := startNode(t)
	both := newNote(4, specialCharacters, []string{"t", "go"}, []string{"t", "nostr"})
	one := newNote(3, "", []string{"t", "go"}, []string{"title", "A & B"})
	comma := newNote(2, "", []string{"t", "a,b"})
	repost := fixture.Event(fixture.Key(2), 6, 1, "")
	s.publishEvents(both, one, comma, repost)
	author := fixture.Key(2).PubKey().String()

	for _, c := range []struct {
		query, json string
		expected    []*nostr.Event
	}{
		{"", `{}`, []*nostr.Event{both, one, comma, repost}},
		{"kinds=1%2C6&limit=2", `{"kinds":[1,6],"limit":2}`, []*nostr.Event{both, one}},
		{"kinds=6&kinds=7&authors=" + author, `{"kinds":[6,7],"authors":["` + author + `"]}`, []*nostr.Event{repost}},
		{"ids=" + one.ID.String(), `{"ids":["` + one.ID.String() + `"]}`, []*nostr.Event{one}},
		{"since=3&until=3", `{"since":3,"until":3}`, []*nostr.Event{one}},
		{"tag.t=go,rust", `{"#t":["go","rust"]}`, []*nostr.Event{both, one}},
		{"all.t=go,nostr", `{"&t":["go","nostr"]}`, []*nostr.Event{both}},
		{"%26t=go,nostr", `{"&t":["go","nostr"]}`, []*nostr.Event{both}},
		{"tag.title=A+%26+B", `{"#title":["A & B"]}`, []*nostr.Event{one}},
		{"filter=" + url.QueryEscape(`[{"#t":["a,b"]},{"kinds":[6]}]`), `[{"#t":["a,b"]},{"kinds":[6]}]`, []*nostr.Event{comma, repost}},
		{"authors=", `{"authors":[]}`, nil},
		{"limit=0", `{"limit":0}`, nil},
	} {
		t.Log(c.query)
		channel := s.openChannel()
		for _, r := range []jsonResponse{
			s.getJSON("/v1/query?" + c.query), s.postJSON("/v1/query", c.json), s.postJSON("/v1/channel/query?full=1", c.json, channel.bearer...),
		} {
			expectEqualEvents(t, r.Events, c.expected...)
			expectHeader(t, r.header, "Cache-Status", "perch; hit")
			if !r.Complete {
				t.Errorf("the answer is not complete: %s", r.body)
			}
		}
		if got := s.postJSON("/v1/channel/query", c.json, channel.bearer...).IDs; !slices.Equal(got, fixture.IDs(c.expected)) {
			t.Errorf("the channel's ids are %v", got)
		}
		stream := s.openSSE("/v1/stream?" + c.query)
		stream.expectEvents("", c.expected...)
		stream.expectMessage("eose")
	}
	if got := s.getJSON("/v1/events/" + both.ID.String()).body; got != both.JSON {
		t.Errorf("by id: %s", got)
	}
	if got := s.getJSON("/v1/query?limit=1").Hints; !slices.Equal(got, []string{"more"}) {
		t.Errorf("an answer cut by its limit has the hints %v", got)
	}
}

func bulkyNotes(n, size int) (newestFirst []*nostr.Event) {
	for i := n; i > 0; i-- {
		newestFirst = append(newestFirst, newNote(int64(i), strings.Repeat("x", size)))
	}
	return newestFirst
}

func TestAnAnswerOfSeveralPiecesArrivesWhole(t *testing.T) {
	s := startNode(t)
	events := bulkyNotes(6, 450_000)
	s.publishEvents(events...)
	expectEqualEvents(t, s.getJSON("/v1/query").Events, events...)
}

func TestAnETagHoldsUntilTheAnswerChanges(t *testing.T) {
	s := startNode(t)
	e := newNote(1, "")
	s.publishEvents(e)
	byID, byKind := "/v1/events/"+e.ID.String(), "/v1/query?kinds=1"
	tags := map[string]string{}
	for _, path := range []string{byID, byKind} {
		tags[path] = s.getJSON(path).header.Get("ETag")
		for _, held := range []string{tags[path], `"other", ` + strings.TrimPrefix(tags[path], "W/")} {
			again := s.expectStatus(http.StatusNotModified, http.MethodGet, path, "", "If-None-Match", held)
			expectHeader(t, again.header, "ETag", tags[path])
			expectHeader(t, again.header, "Cache-Control", "public, max-age=0, s-maxage=10, must-revalidate")
			expectHeader(t, again.header, "Vary", "Accept-Encoding, Authorization")
		}
		expectHeader(t, s.expectStatus(http.StatusOK, http.MethodHead, path, "").header, "ETag", tags[path])
	}

	s.publishEvents(fixture.Event(fixture.Key(1), nostr.KindDeletion, 2, "", []string{"e", e.ID.String()}))
	expectEqualEvents(t, s.getJSON(byKind, "If-None-Match", tags[byKind]).Events)
	gone := s.expectStatus(http.StatusNotFound, http.MethodGet, byID, "", "If-None-Match", tags[byID])
	expectHeader(t, gone.header, "Cache-Control", "no-store")
}

func TestAnswersAreCompressedAndStreamsAreNot(t *testing.T) {
	s := startNode(t)
	s.publishEvents(bulkyNotes(2, 2000)...)
	packed := s.getJSON("/v1/query", "Accept-Encoding", "gzip")
	expectHeader(t, packed.header, "Content-Encoding", "gzip")
	if got := fixture.Must(io.ReadAll(fixture.Must(gzip.NewReader(strings.NewReader(packed.body))))); string(got) != s.getJSON("/v1/query").body {
		t.Errorf("unpacked: %.200s", got)
	}
	stream := s.openSSE("/v1/stream", "Accept-Encoding", "gzip, zstd")
	stream.expectMessage("message")
	expectHeader(t, stream.header, "Content-Encoding", "none")

	plain := startNode(t, func(_ *edge.Config, c *api.Config) { c.NoCompression = true })
	plain.publishEvents(bulkyNotes(2, 2000)...)
	expectHeader(t, plain.getJSON("/v1/query", "Accept-Encoding", "gzip").header, "Content-Encoding", "")
}

func TestARefusalIsAProblemThatNamesTheField(t *testing.T) {
	s := startNode(t, func(c *edge.Config, _ *api.Config) {
		c.Limits.MaxMessage, c.Limits.MaxFilters, c.Limits.MaxFilterValues = 4096, 2, 3
	})
	for _, c := range []struct {
		method, path, body string
		status             int
		field              string
	}{
		{"GET", "/v1/query?authors=npub1", "", 400, "authors"},
		{"GET", "/v1/query?kinds=1,note", "", 400, "kinds"},
		{"GET", "/v1/query?kinds=-1", "", 400, "kinds"},
		{"GET", "/v1/query?kinds=1,2,3,4", "", 400, "kinds"},
		{"GET", "/v1/query?author=x", "", 400, "author"},
		{"GET", "/v1/query?limit=1&limit=2", "", 400, "limit"},
		{"GET", "/v1/query?tag.t=%ff", "", 400, "tag.t"},
		{"GET", "/v1/query?tag.t=%zz", "", 400, "query"},
		{"GET", "/v1/query?filter={}&limit=1", "", 400, "filter"},
		{"GET", "/v1/query?tag.t=" + strings.Repeat("x", 5000), "", 414, "query"},
		{"GET", "/v1/stream?since=yesterday", "", 400, "since"},
		{"GET", "/v1/events/abc", "", 400, "id"},
		{"GET", "/v1/events/" + strings.Repeat("a", 64), "", 404, "id"},
		{"POST", "/v1/query", "", 400, "filter"},
		{"POST", "/v1/query", `{"limit":-1}`, 400, "limit"},
		{"POST", "/v1/query", `{} {}`, 400, "body"},
		{"POST", "/v1/query", `[{},{},{}]`, 400, "filters"},
		{"POST", "/v1/query", strings.Repeat(" ", 5000) + "{}", 413, "body"},
		{"POST", "/v1/events", strings.Replace(newNote(1, "signed").JSON, "signed", "altered", 1), 400, "id"},
		{"POST", "/v1/channel/query", "{}", 401, "Authorization"},
		{"PUT", "/v1/query", "{}", 405, "method"},
		{"GET", "/v1/nothing", "", 404, "path"},
	} {
		r := s.expectStatus(c.status, c.method, c.path, c.body)
		if r.Field != c.field || r.Status != c.status || r.Detail == "" {
			t.Errorf("%s %.60s: %s; expected field %s", c.method, c.path, r.body, c.field)
		}
		expectHeader(t, r.header, "Content-Type", "application/problem+json")
		expectHeader(t, r.header, "Access-Control-Allow-Origin", "*")
		expectHeader(t, r.header, "Cache-Control", "no-store")
	}

	unannounced := s.HTTP.Open(http.MethodPost, "/v1/query", io.MultiReader(strings.NewReader(strings.Repeat(" ", 5000)+"{}")))
	defer unannounced.Body.Close()
	if unannounced.StatusCode != http.StatusRequestEntityTooLarge {
		t.Errorf("a long body without a length got status %d", unannounced.StatusCode)
	}
}

func TestAWriteGetsItsVerdictAndAFittingStatus(t *testing.T) {
	s := startNode(t)
	e := newNote(1, "")
	if got, expected := s.postJSON("/v1/events", e.JSON).body, `{"id":"`+e.ID.String()+`","accepted":true,"message":""}`; got != expected {
		t.Errorf("got %s, expected %s", got, expected)
	}
	if r := s.postJSON("/v1/events", e.JSON); !strings.HasPrefix(r.Message, "duplicate:") {
		t.Errorf("a second time: %s", r.body)
	}
	protected := newNote(2, "", []string{"-"})
	for refused, status := range map[*nostr.Event]int{
		nostr.Draft{Kind: 1}.Unsigned(e.PubKey):       http.StatusBadRequest,
		newNote(time.Now().Add(time.Hour).Unix(), ""): http.StatusBadRequest,
		protected: http.StatusUnauthorized,
	} {
		r := s.expectStatus(status, http.MethodPost, "/v1/events", refused.JSON)
		if r.ID != refused.ID.String() || *r.Accepted || !strings.HasPrefix(r.Message, r.Code+":") {
			t.Errorf("the refusal is %s", r.body)
		}
	}
	payload := []string{"payload", fmt.Sprintf("%x", sha256.Sum256([]byte(protected.JSON)))}
	asAuthor := testclient.SignNIP98(fixture.Key(1), http.MethodPost, s.HTTP.URL+"/v1/events", payload)
	s.expectStatus(http.StatusUnauthorized, http.MethodPost, "/v1/events", newNote(3, "another body").JSON, asAuthor...)
	s.postJSON("/v1/events", protected.JSON, asAuthor...)
}

func TestOnlyARequestSignedByTheRecipientReadsAGiftWrap(t *testing.T) {
	s := startNode(t)
	owner, outsider := fixture.Key(2), fixture.Key(3)
	wrap := newGiftWrap(owner, 1)
	s.publishEvents(wrap)
	byKind, byID := "/v1/query?kinds=1059", "/v1/events/"+wrap.ID.String()

	for _, path := range []string{byKind, byID} {
		r := s.getJSON(path, testclient.SignNIP98(owner, http.MethodGet, s.HTTP.URL+path)...)
		if !strings.Contains(r.body, wrap.JSON) {
			t.Errorf("the recipient got %s", r.body)
		}
		expectHeader(t, r.header, "Cache-Control", "private, no-store")
	}
	s.openSSE("/v1/stream?kinds=1059", testclient.SignNIP98(owner, http.MethodGet, s.HTTP.URL+"/v1/stream?kinds=1059")...).expectEvents("", wrap)

	expectEqualEvents(t, s.getJSON("/v1/query").Events)
	expectEqualEvents(t, s.getJSON(byKind, testclient.SignNIP98(outsider, http.MethodGet, s.HTTP.URL+byKind)...).Events)
	s.expectStatus(http.StatusNotFound, http.MethodGet, byID, "")
	s.expectStatus(http.StatusUnauthorized, http.MethodGet, "/v1/stream?kinds=1059", "", "Accept", "text/event-stream")
	for _, headers := range [][]string{
		nil,
		testclient.SignNIP98(owner, http.MethodGet, "https://elsewhere.example"+byKind),
		testclient.SignNIP98(owner, http.MethodGet, s.HTTP.URL+"/v1/query"),
		testclient.SignNIP98(owner, http.MethodPost, s.HTTP.URL+byKind),
		{"Authorization", "Nostr !"},
		{"Authorization", "Nostr e30="},
		{"Authorization", "Bearer made.up"},
	} {
		r := s.expectStatus(http.StatusUnauthorized, http.MethodGet, byKind, "", headers...)
		expectHeader(t, r.header, "WWW-Authenticate", `Nostr, Bearer realm="channel"`)
	}
}

func TestAMembersOnlyAnswerIsNeverForASharedCache(t *testing.T) {
	member := fixture.Key(1)
	s := startNode(t, func(c *edge.Config, _ *api.Config) { c.Members = []nostr.PubKey{member.PubKey()} })
	s.expectStatus(http.StatusUnauthorized, http.MethodGet, "/v1/query", "")
	s.expectStatus(http.StatusForbidden, http.MethodGet, "/v1/query", "", testclient.SignNIP98(fixture.Key(2), http.MethodGet, s.HTTP.URL+"/v1/query")...)
	expectHeader(t, s.getJSON("/v1/query", testclient.SignNIP98(member, http.MethodGet, s.HTTP.URL+"/v1/query")...).header, "Cache-Control", "private, no-store")
}

func slowRate(c *edge.Config, _ *api.Config) {
	c.Limits.NoRateLimit, c.Limits.RequestsPerSecond = false, 0.01
}

// exhaustRateLimit repeats a query until its address is refused, and returns that refusal's headers.
func (s *testNode) exhaustRateLimit(path string, headers ...string) http.Header {
	s.t.Helper()
	for range 5000 {
		response := s.HTTP.Open(http.MethodHead, path, nil, headers...)
		response.Body.Close()
		if response.StatusCode == http.StatusTooManyRequests {
			return response.Header
		}
	}
	s.t.Fatal("the rate limit never applied")
	return nil
}

func TestNonsenseCountsAgainstTheRateLimitToo(t *testing.T) {
	s := startNode(t, slowRate)
	expectHeader(t, s.exhaustRateLimit("/v1/query?kinds=x", "Test-Client", "192.0.2.1"), "Retry-After", "2")
	s.getJSON("/v1/query", "Test-Client", "192.0.2.2")
}

func TestAPreflightAllowsWhatTheAPINeeds(t *testing.T) {
	r := startNode(t).expectStatus(http.StatusNoContent, http.MethodOptions, "/v1/channel/filters/1", "",
		"Origin", "https://app.example", "Access-Control-Request-Method", "DELETE")
	expectHeader(t, r.header, "Access-Control-Allow-Origin", "*")
	expectHeader(t, r.header, "Access-Control-Allow-Methods", "OPTIONS, DELETE")
	expectHeader(t, r.header, "Access-Control-Allow-Headers", "Authorization, Content-Type, If-None-Match, Last-Event-ID, *")
}
