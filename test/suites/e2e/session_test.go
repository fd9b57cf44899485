package e2e

import (
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

// userSession is one user at one node, with a WebSocket and a channel open. It
// keeps every byte that it is sent.
type userSession struct {
	t       *testing.T
	node    *harness.Process
	key     *nostr.SecretKey // signs HTTP requests; nil if anonymous
	socket  *testclient.Client
	channel *sseReader
	token   string
	streams []*sseReader
	bodies  []string
}

func openUserSession(t *testing.T, node *harness.Process, key *nostr.SecretKey) *userSession {
	t.Helper()
	v := &userSession{t: t, node: node, key: key, socket: node.Dial(), channel: openSSE(t, node.HTTP.URL+"/v1/channel", nil)}
	if v.token = v.channel.waitForFrame("", "token").Token; v.token == "" {
		t.Fatalf("no token on the channel: %s", v.channel.getTranscript())
	}
	return v
}

// authenticate answers the challenges of the WebSocket and the channel, if there is a key.
func (v *userSession) authenticate() *userSession {
	v.t.Helper()
	if v.key != nil {
		v.socket.Login(v.key)
		if response := v.authenticateChannel(v.node.URL); response.Status != http.StatusOK {
			v.t.Fatalf("AUTH on the channel: %d %s", response.Status, response.Body)
		}
	}
	return v
}

func (v *userSession) getChannelChallenge() sseFrame {
	v.sendRequest(v.useToken, http.MethodPost, "/v1/query", `{"kinds":[1059]}`)
	return v.channel.waitForFrame("", "auth")
}

func (v *userSession) authenticateChannel(relayURL string) testclient.Response {
	return v.sendRequest(v.useToken, http.MethodPost, "/v1/channel/auth", newAuthEvent(v.key, relayURL, v.getChannelChallenge().Challenge).JSON)
}

func newAuthEvent(key *nostr.SecretKey, relayURL, challenge string) *nostr.Event {
	return fixture.Event(key, nostr.KindAuth, time.Now().Unix(), "", []string{"relay", relayURL}, []string{"challenge", challenge})
}

// credential says who makes a request.
type credential func(method, url string) []string

func (v *userSession) useToken(_, _ string) []string {
	return []string{"Authorization", "Bearer " + v.token}
}

func (v *userSession) useNIP98(method, url string) []string {
	if v.key == nil {
		return nil
	}
	return testclient.SignNIP98(v.key, method, url)
}

func (v *userSession) sendRequest(as credential, method, path, body string) testclient.Response {
	v.t.Helper()
	response := v.node.HTTP.Do(method, path, body, as(method, v.node.HTTP.URL+path)...)
	if v.bodies = append(v.bodies, response.Body); response.Status == http.StatusInternalServerError || response.Status == http.StatusBadRequest && path != "/v1/channel/auth" {
		v.t.Errorf("%s %s: %d %s", method, path, response.Status, response.Body)
	}
	return response
}

func (v *userSession) getTranscript() string {
	all := append([]string{v.socket.GetTranscript(), v.channel.getTranscript()}, v.bodies...)
	for _, s := range v.streams {
		all = append(all, s.getTranscript())
	}
	return strings.Join(all, "\n")
}

// readResult is what one read showed. Some read methods give only ids, or a number.
type readResult struct {
	Events   []*nostr.Event `json:"events"`
	IDs      []nostr.ID     `json:"ids"`
	Complete bool           `json:"complete"`
	FilterID string         `json:"filter_id"`
	count    int
}

func (s readResult) countEvents() int { return len(s.Events) + len(s.IDs) + s.count }

func (v *userSession) decodeResult(response testclient.Response) (s readResult) {
	v.t.Helper()
	if response.Status == http.StatusOK {
		fixture.Check(v.t, json.Unmarshal([]byte(response.Body), &s))
	}
	return s
}

func encodeFilterParameter(f nostr.Filter) string {
	return "?filter=" + url.QueryEscape(string(f.AppendJSON(nil)))
}

func (v *userSession) readByREQ(f nostr.Filter) readResult {
	a := v.socket.Query(f)
	return readResult{Events: a.Events, Complete: a.IsComplete()}
}

func (v *userSession) readByCOUNT(f nostr.Filter) readResult {
	m := v.socket.Count(f)
	return readResult{count: int(m.Count), Complete: m.Verb == nostr.VerbCount && !m.Approximate}
}

// readByNegentropy offers an empty set, to which a relay's first reply lists its own.
func (v *userSession) readByNegentropy(f nostr.Filter) readResult {
	sub, empty := v.socket.NewSubscriptionID(), negentropy.NewSet(nil)
	v.socket.Send(nostr.AppendNegOpen(nil, sub, &f, empty.Open()))
	m := v.socket.WaitForMessage("the answer to NEG-OPEN", func(m nostr.RelayMessage) bool { return m.Sub == sub })
	if m.Verb != nostr.VerbNegMsg {
		return readResult{}
	}
	v.socket.Send(nostr.AppendMessage(nil, nostr.VerbNegClose, sub))
	next, _, need, err := empty.Continue(m.Payload, 1<<20)
	fixture.Check(v.t, err)
	return readResult{IDs: need, Complete: next == nil}
}

func (v *userSession) openFeed(cursor string) testclient.Result {
	sub := v.socket.NewSubscriptionID()
	v.socket.Send(nostr.AppendMessage(nil, nostr.VerbFeed, sub, cursor))
	return v.socket.TakeResult(sub)
}

// readByFeed follows the feed from the start of the store whose cursor it is, and keeps what matches.
func (v *userSession) readByFeed(cursor string, f nostr.Filter) readResult {
	a := v.openFeed(cursor)
	v.socket.Send(nostr.AppendMessage(nil, nostr.VerbClose, a.Sub))
	return readResult{Events: slices.DeleteFunc(a.Events, func(e *nostr.Event) bool { return !f.Match(e) }), Complete: a.Hints.Has(nostr.Resumed)}
}

func (v *userSession) postQuery(as credential, f nostr.Filter) readResult {
	return v.decodeResult(v.sendRequest(as, http.MethodPost, "/v1/query", string(f.AppendJSON(nil))))
}

func (v *userSession) getQuery(as credential, f nostr.Filter) readResult {
	return v.decodeResult(v.sendRequest(as, http.MethodGet, "/v1/query"+encodeFilterParameter(f), ""))
}

func (v *userSession) getEvent(as credential, id nostr.ID) readResult {
	response := v.sendRequest(as, http.MethodGet, "/v1/events/"+id.String(), "")
	if response.Status != http.StatusOK {
		return readResult{Complete: response.Status == http.StatusNotFound}
	}
	e, err := nostr.ParseEvent([]byte(response.Body))
	fixture.Check(v.t, err)
	return readResult{Events: []*nostr.Event{e}, Complete: true}
}

// openStream returns a stream that has sent its stored part, and whether that was complete.
func (v *userSession) openStream(f nostr.Filter) (*sseReader, bool) {
	url := v.node.HTTP.URL + "/v1/stream" + encodeFilterParameter(f)
	s := openSSE(v.t, url, v.useNIP98(http.MethodGet, url))
	v.streams = append(v.streams, s)
	return s, s.waitForFrame("", "eose", "closed").Complete
}

func (v *userSession) readByStream(f nostr.Filter) readResult {
	s, complete := v.openStream(f)
	s.close()
	return readResult{Events: s.getEvents(""), Complete: complete}
}

// openFilter returns the answer from the cache together with what the channel added to it.
func (v *userSession) openFilter(parameters string, f nostr.Filter) readResult {
	s := v.decodeResult(v.sendRequest(v.useToken, http.MethodPost, "/v1/channel/query"+parameters, string(f.AppendJSON(nil))))
	if s.FilterID != "" {
		s.Complete = v.channel.waitForFrame(s.FilterID, "eose", "closed").Complete
		s.Events = append(s.Events, v.channel.getEvents(s.FilterID)...)
	}
	return s
}

func (v *userSession) readByChannel(parameters string, f nostr.Filter) readResult {
	s := v.openFilter(parameters, f)
	if s.FilterID != "" {
		v.sendRequest(v.useToken, http.MethodDelete, "/v1/channel/filters/"+s.FilterID, "")
	}
	return s
}
