package api_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// A sseReader reads SSE line by line, and accepts nothing that the API does not promise.
type sseReader struct {
	t      testing.TB
	header http.Header
	body   io.Closer
	lines  *bufio.Reader
	lastID string
	retry  string
	data   string   // of the last message
	bearer []string // a channel's Authorization header
}

func (s *testNode) openSSE(path string, headers ...string) *sseReader {
	s.t.Helper()
	response := s.HTTP.Open(http.MethodGet, path, nil, append(headers, "Accept", "text/event-stream")...)
	s.t.Cleanup(func() { response.Body.Close() })
	if response.StatusCode != http.StatusOK {
		s.t.Fatalf("GET %s: status %d: %s", path, response.StatusCode, fixture.Must(io.ReadAll(response.Body)))
	}
	return &sseReader{t: s.t, header: response.Header, body: response.Body, lines: bufio.NewReader(response.Body)}
}

func (s *testNode) openChannel(headers ...string) *sseReader {
	s.t.Helper()
	l := s.openSSE("/v1/channel", headers...)
	l.bearer = []string{"Authorization", "Bearer " + l.expectMessage("token").Token}
	return l
}

func (l *sseReader) readLine() string {
	l.t.Helper()
	line, err := l.lines.ReadString('\n')
	if err != nil {
		l.t.Fatalf("the stream ended: %v", err)
	}
	if strings.Contains(line, "\r") {
		l.t.Fatalf("a carriage return ends this line early: %q", line)
	}
	return line[:len(line)-1]
}

// next returns the next message's type and data.
func (l *sseReader) next() (name string, data payload) {
	l.t.Helper()
	name, l.data = "message", ""
	for line := l.readLine(); line != "" || l.data == ""; line = l.readLine() {
		switch field, value, _ := strings.Cut(line, ": "); {
		case field == "id":
			l.lastID = value
		case field == "event":
			name = value
		case field == "retry":
			l.retry = value
		case field == "data" && value != "" && l.data == "":
			l.data = value
		case field != "":
			l.t.Fatalf("unexpected line %q", line)
		}
	}
	if err := json.Unmarshal([]byte(l.data), &data); err != nil {
		l.t.Fatalf("%v in %.300s", err, l.data)
	}
	if name == "message" && data.Event == nil {
		data.Event = fixture.Must(nostr.ParseEvent([]byte(l.data)))
	}
	return name, data
}

func (l *sseReader) expectMessage(expected string) payload {
	l.t.Helper()
	name, data := l.next()
	if name != expected {
		l.t.Fatalf("got %s %.300s, expected %s", name, l.data, expected)
	}
	return data
}

func (l *sseReader) expectEvents(filterID string, expected ...*nostr.Event) {
	l.t.Helper()
	for _, e := range expected {
		got := l.expectMessage("message")
		expectEqualEvents(l.t, []*nostr.Event{got.Event}, e)
		if got.FilterID != filterID {
			l.t.Fatalf("the event came under filter %q, expected %q", got.FilterID, filterID)
		}
	}
}

func (l *sseReader) waitForHeartbeat() {
	l.t.Helper()
	for !strings.HasPrefix(l.readLine(), ":") {
		continue
	}
}

// waitForEnd reads until the server ends the response.
func (l *sseReader) waitForEnd() {
	l.t.Helper()
	if _, err := io.Copy(io.Discard, l.lines); errors.Is(err, context.DeadlineExceeded) {
		l.t.Fatal("the stream did not end")
	}
}

// disconnect closes the connection and returns the header that resumes it.
func (l *sseReader) disconnect() []string {
	l.body.Close()
	return []string{"Last-Event-ID", l.lastID}
}

// signChallenge returns the NIP-42 event for a challenge.
func signChallenge(key *nostr.SecretKey, challenge payload) string {
	return fixture.Event(key, nostr.KindAuth, time.Now().Unix(), "",
		[]string{"relay", challenge.Relay}, []string{"challenge", challenge.Challenge}).JSON
}
