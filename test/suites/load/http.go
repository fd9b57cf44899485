package load

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"
)

// HTTP queries perch's /v1/query over one persistent connection.
type HTTP struct {
	ctx       context.Context
	cancel    context.CancelFunc
	watchdog  *time.Timer // cancels ctx after ioTimeout without a response
	base      string
	token     string
	transport *http.Transport
	body      bytes.Buffer
}

// NewHTTP returns a client of the node with that ws or http URL, for one goroutine.
func NewHTTP(ctx context.Context, url string) *HTTP {
	h := &HTTP{base: toHTTPURL(url), transport: &http.Transport{DialContext: dial, DisableCompression: true, ReadBufferSize: 64 << 10}}
	h.ctx, h.cancel = context.WithCancel(ctx)
	h.watchdog = time.AfterFunc(ioTimeout, h.cancel)
	return h
}

func toHTTPURL(url string) string {
	return strings.TrimSuffix(strings.Replace(url, "ws://", "http://", 1), "/")
}

// Close drops the client's connections.
func (h *HTTP) Close() {
	h.watchdog.Stop()
	h.cancel()
	h.transport.CloseIdleConnections()
}

// open returns a successful response. It follows no redirect.
func (h *HTTP) open(method, path, body string) (io.ReadCloser, http.Header, error) {
	h.watchdog.Reset(ioTimeout)
	request, err := http.NewRequestWithContext(h.ctx, method, h.base+path, strings.NewReader(body))
	if err != nil {
		return nil, nil, err
	}
	if body != "" {
		request.Header.Set("Content-Type", "application/json")
	}
	if h.token != "" {
		request.Header.Set("Authorization", "Bearer "+h.token)
	}
	response, err := h.transport.RoundTrip(request)
	if err != nil {
		return nil, nil, err
	}
	if response.StatusCode/100 != 2 {
		defer response.Body.Close()
		output, _ := io.ReadAll(io.LimitReader(response.Body, 300))
		return nil, nil, fmt.Errorf("%s %.40s: %s: %q", method, path, response.Status, output)
	}
	return response.Body, response.Header, nil
}

// fetch reads a whole response into h.body.
func (h *HTTP) fetch(method, path, body string) (http.Header, error) {
	response, header, err := h.open(method, path, body)
	if err != nil {
		return nil, err
	}
	defer response.Close()
	h.body.Reset()
	_, err = h.body.ReadFrom(io.LimitReader(response, maxMessage))
	return header, err
}

// RunQuery posts the query.
func (h *HTTP) RunQuery(q *Query) (Answer, error) { return h.post("/v1/query", q) }

func (h *HTTP) post(path string, q *Query) (Answer, error) {
	header, err := h.fetch(http.MethodPost, path, q.JSON)
	body := h.body.Bytes()
	return Answer{
		// Inside a string the quotes would be escaped, so this marks only events.
		Events:     bytes.Count(body, []byte(`,"sig":"`)),
		Incomplete: !isMarkedComplete(body[max(len(body)-100, 0):]),
		Hit:        strings.Contains(header.Get("Cache-Status"), "; hit"),
	}, err
}

func isMarkedComplete(json []byte) bool { return bytes.Contains(json, []byte(`"complete":true`)) }
