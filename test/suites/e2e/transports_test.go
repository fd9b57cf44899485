package e2e

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/workload"
)

// listTransports returns the ways to get a query's whole events.
func listTransports() []readMethod {
	return []readMethod{
		{name: "WebSocket", read: (*userSession).readByREQ},
		{name: "POST query", read: func(v *userSession, f nostr.Filter) readResult { return v.postQuery(v.useNIP98, f) }},
		{name: "GET query", read: func(v *userSession, f nostr.Filter) readResult { return v.getQuery(v.useNIP98, f) }},
		{name: "stream", read: (*userSession).readByStream},
		{name: "channel", read: func(v *userSession, f nostr.Filter) readResult { return v.readByChannel("?full=1", f) }},
	}
}

func TestTheSameQueryGivesTheSameEventsOnEveryTransport(t *testing.T) {
	t.Parallel()
	corpus := workload.NewCorpus(workload.Generate(workload.Config{Seed: 2, Events: 500, Newest: baseTime}))
	archive := harness.NewProcess(t)
	harness.ImportEvents(t, archive.DataDir, corpus.Events...)
	users := map[string]*userSession{"the archive": openUserSession(t, archive.Start(), nil), "the edge": openUserSession(t, startEdge(t, archive.URL), nil)}
	ways, queries, found := listTransports(), corpus.Popular(2), 0
	for _, shape := range workload.Shapes() {
		// Each transport has a turn at being the first to ask the edge.
		for turn := range ways {
			f := queries.Next(shape)
			expected := corpus.Answer(&f)
			found += len(expected)
			for _, method := range slices.Concat(ways[turn:], ways[:turn]) {
				for where, v := range users {
					description, actual := fmt.Sprintf("%s, by %s at %s", shape.Title, method.name, where), method.read(v, f)
					if method.name == "channel" { // the cache's first answer may hold older events than make the limit
						slices.SortFunc(actual.Events, nostr.NewestFirst)
						actual.Events = actual.Events[:min(len(actual.Events), max(f.Limit, len(expected)))]
					}
					if expectEvents(t, description, actual.Events, expected...); !actual.Complete {
						t.Errorf("%s: incomplete", description)
					}
				}
			}
		}
	}
	if found < 100 {
		t.Errorf("the queries match only %d events", found)
	}
}

// The same text as a Go string, as JSON.stringify writes it, and as another encoder might.
const (
	awkwardText        = "\x01\u2028<&😀é/\n\"\\\r\t\b\f\x7f\n\ndata: x"
	awkwardStringified = `"\u0001` + "\u2028" + `<&😀é/\n\"\\\r\t\b\f` + "\x7f" + `\n\ndata: x"`
	awkwardRespelt     = `"\u0001\u2028\u003c\u0026\ud83d\ude00\u00E9\/\u000a\"\\\r\t\u0008\u000C\u007f\n\ndata: x"`
)

// newSpecialCharacterEvent returns the n-th event of an author with that text, and an unusual spelling of it.
func newSpecialCharacterEvent(t *testing.T, author *nostr.SecretKey, n int64) (e *nostr.Event, respelt string) {
	e = fixture.Event(author, 1, baseTime+n, awkwardText, []string{"t", awkwardText})
	if e.ID != sha256.Sum256(fmt.Appendf(nil, `[0,"%s",%d,1,[["t",%s]],%[3]s]`, e.PubKey, e.CreatedAt, awkwardStringified)) || !e.Verify() {
		t.Fatalf("%s is not what JavaScript would sign", e.JSON)
	}
	return e, fmt.Sprintf(`{ "sig": "%x", "extra": {"a": [1]}, "content": %s, "tags": [ ["t", %[2]s] ], "kind": 1, "created_at": %d, "pubkey": "%s", "id": "%s" }`,
		e.Signature(), awkwardRespelt, e.CreatedAt, e.PubKey, e.ID)
}

func TestSpecialCharactersRoundTripThroughEveryInterface(t *testing.T) {
	t.Parallel()
	author, archive := fixture.Key(1), harness.NewProcess(t)
	imported, spelling := newSpecialCharacterEvent(t, author, 0)
	harness.RunCommand(t, spelling+"\n", "import", "-", "--data", archive.DataDir)
	edge := startEdge(t, archive.Start().URL)
	all, byTag := []*nostr.Event{imported}, fixture.Filter(`{"#t":[%s]}`, awkwardRespelt)

	for _, node := range []*harness.Process{edge, archive} {
		v := openUserSession(t, node, nil)
		live := byTag
		live.Limit = 0
		sub, filterID := v.socket.Subscribe(live).Sub, v.openFilter("", live).FilterID
		stream, _ := v.openStream(live)

		bySocket, spelling := newSpecialCharacterEvent(t, author, int64(len(all)))
		v.socket.Send([]byte(`["EVENT", ` + spelling + `]`))
		byPost, spelling := newSpecialCharacterEvent(t, author, int64(len(all)+1))
		if verdict, response := v.socket.WaitForOK(bySocket.ID), v.sendRequest(v.useNIP98, http.MethodPost, "/v1/events", spelling); !verdict.Accepted || response.Status != http.StatusOK {
			t.Fatalf("publishing: %+v, and over HTTP %s", verdict, response.Body)
		}
		all = append(all, bySocket, byPost)

		fixture.WaitUntil(t, "both have come live", func() bool { return len(stream.getEvents("")) >= 2 && len(v.channel.getEvents(filterID)) >= 2 })
		expectEvents(t, "live on the WebSocket", []*nostr.Event{v.socket.WaitForEvent(sub), v.socket.WaitForEvent(sub)}, bySocket, byPost)
		expectEvents(t, "live on the stream", stream.getEvents(""), bySocket, byPost)
		expectEvents(t, "live on the channel", v.channel.getEvents(filterID), bySocket, byPost)
		for _, method := range listTransports() {
			expectEvents(t, method.name, method.read(v, byTag).Events, all...)
		}
		expectEvents(t, "by id", v.getEvent(v.useNIP98, imported.ID).Events, imported)
	}

	exported, copied := harness.RunCommand(t, "", "export", "--data", archive.DataDir), harness.NewProcess(t)
	if exported != fixture.Lines(all) || strings.Count(exported, awkwardStringified) != 2*len(all) {
		t.Errorf("the export is\n%s", exported)
	}
	harness.RunCommand(t, exported, "import", "-", "--data", copied.DataDir)
	expectComplete(t, "exported and imported", copied.Start().Dial().Query(byTag), all...)
}
