package e2e

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/testclient"
)

// sseFrame is one message of a stream or a channel. An event's Type is "".
type sseFrame struct {
	Type      string       `json:"-"`
	FilterID  string       `json:"filter_id"`
	Event     *nostr.Event `json:"event"`
	Complete  bool         `json:"complete"`
	Token     string       `json:"token"`
	Challenge string       `json:"challenge"`
	Archive   string       `json:"archive"`
}

// sseReader keeps all of one response. Unlike a real client it never reconnects.
type sseReader struct {
	t     *testing.T
	close func()

	mu     sync.Mutex
	frames []sseFrame
	raw    strings.Builder
	ended  bool
}

func openSSE(t *testing.T, url string, header []string) *sseReader {
	t.Helper()
	client := testclient.NewHTTP(t, url)
	client.Timeout = 10 * time.Minute                           // a stream stays open for a whole test
	response := client.Open(http.MethodGet, "", nil, header...) //nolint:bodyclose // by s.close
	var reading sync.WaitGroup
	s := &sseReader{t: t, close: func() { response.Body.Close(); reading.Wait() }}
	reading.Go(func() { s.readFrames(response.Body) })
	t.Cleanup(s.close)
	return s
}

func (s *sseReader) readFrames(body io.Reader) {
	in := bufio.NewReader(body)
	var kind, data string
	for ended := false; !ended; {
		line, err := in.ReadString('\n')
		ended = err != nil
		s.mu.Lock()
		s.raw.WriteString(line)
		switch field, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ":"); {
		case field == "event":
			kind = strings.TrimSpace(value)
		case field == "data":
			data = value
		case line == "\n" && data != "":
			s.frames = append(s.frames, s.parseFrame(kind, []byte(data)))
			kind, data = "", ""
		}
		s.ended = ended
		s.mu.Unlock()
	}
}

func (s *sseReader) parseFrame(kind string, data []byte) sseFrame {
	f := sseFrame{Type: kind}
	err := json.Unmarshal(data, &f)
	if err == nil && kind == "" && f.FilterID == "" {
		f.Event, err = nostr.ParseEvent(data)
	}
	if err != nil {
		s.t.Errorf("the message %.200s: %v", data, err)
	}
	return f
}

// waitForFrame returns the first frame of one of those types, or none if the response ends without.
func (s *sseReader) waitForFrame(filterID string, types ...string) (found sseFrame) {
	s.t.Helper()
	fixture.WaitUntil(s.t, "there comes "+strings.Join(types, " or "), func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		i := slices.IndexFunc(s.frames, func(f sseFrame) bool { return f.FilterID == filterID && slices.Contains(types, f.Type) })
		if i >= 0 {
			found = s.frames[i]
		}
		return i >= 0 || s.ended
	})
	return found
}

func (s *sseReader) getEvents(filterID string) (events []*nostr.Event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range s.frames {
		if f.Event != nil && f.FilterID == filterID {
			events = append(events, f.Event)
		}
	}
	return events
}

func (s *sseReader) getTranscript() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.raw.String()
}
