package load

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
)

// sseReader reads perch's SSE messages, whose data is one line.
type sseReader struct{ *bufio.Reader }

func newSSEReader(body io.Reader) sseReader { return sseReader{bufio.NewReaderSize(body, 1<<20)} }

// readMessage returns a message's type, empty for an event, and its data, valid until the next call.
func (r sseReader) readMessage() (name string, data []byte, err error) {
	for {
		line, err := r.ReadSlice('\n')
		if err != nil {
			return "", nil, err
		}
		if data, found := bytes.CutPrefix(line, []byte("data: ")); found {
			return name, data, nil
		}
		if named, found := bytes.CutPrefix(line, []byte("event: ")); found {
			name = string(bytes.TrimSpace(named))
		}
	}
}

// readUntilEOSE adds to an answer what comes before eose.
func (r sseReader) readUntilEOSE(answer Answer) (Answer, error) {
	for {
		name, data, err := r.readMessage()
		switch {
		case err != nil:
			return answer, err
		case name == "":
			answer.Events++
		case name == "eose":
			answer.Incomplete = !isMarkedComplete(data)
			return answer, nil
		case name != "auth":
			return answer, fmt.Errorf("the relay sent %s: %.300q", name, data)
		}
	}
}

// Stream sends each query on a new /v1/stream, and disconnects at its eose.
type Stream struct {
	*HTTP
	reader sseReader
}

// NewStream returns a client of the node at url, for one goroutine.
func NewStream(ctx context.Context, url string) *Stream {
	return &Stream{NewHTTP(ctx, url), newSSEReader(nil)}
}

// RunQuery reads the query's stored events.
func (s *Stream) RunQuery(q *Query) (Answer, error) {
	body, _, err := s.open(http.MethodGet, "/v1/stream?filter="+url.QueryEscape(q.JSON), "")
	if err != nil {
		return Answer{}, err
	}
	defer body.Close()
	s.reader.Reset(body)
	return s.reader.readUntilEOSE(Answer{})
}

// Channel sends all its queries through one /v1/channel.
type Channel struct {
	*HTTP
	reader sseReader
}

// OpenChannel returns a client of the node at url, for one goroutine.
func OpenChannel(ctx context.Context, url string) (*Channel, error) {
	c := &Channel{HTTP: NewHTTP(ctx, url)}
	if err := c.start(); err != nil {
		c.Close()
		return nil, fmt.Errorf("opening a channel: %w", err)
	}
	return c, nil
}

func (c *Channel) start() error {
	body, _, err := c.open(http.MethodGet, "/v1/channel", "") // ends with the client's context
	if err != nil {
		return err
	}
	c.reader = newSSEReader(body)
	_, data, err := c.reader.readMessage()
	if err != nil {
		return err
	}
	var first struct{ Token string }
	err = json.Unmarshal(data, &first)
	c.token = first.Token
	return err
}

// RunQuery takes whole events from the cache, waits for the rest and eose, and ends the filter.
func (c *Channel) RunQuery(q *Query) (Answer, error) {
	answer, err := c.post("/v1/channel/query?full=1", q)
	if err != nil {
		return answer, err
	}
	_, rest, _ := bytes.Cut(c.body.Bytes(), []byte(`"filter_id":"`))
	id, _, _ := bytes.Cut(rest, []byte(`"`))
	if answer, err = c.reader.readUntilEOSE(answer); err != nil {
		return answer, err
	}
	_, err = c.fetch(http.MethodDelete, "/v1/channel/filters/"+string(id), "")
	return answer, err
}
