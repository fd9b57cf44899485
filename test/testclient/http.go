// Package testclient is the HTTP and WebSocket client of the tests. Unlike a
// stock Nostr client, it reports exactly what a server sends, duplicates included.
// It imports no server code, so white-box tests of any package can use it.
package testclient

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// HTTP sends requests to one base URL. Its methods take headers as name, value, name, value.
type HTTP struct {
	URL string
	// Transport may be replaced before the first request. The default adds no
	// Accept-Encoding, and opens a connection per request, so a server may restart.
	Transport http.RoundTripper
	// Timeout bounds a request, including the reading of its body.
	Timeout time.Duration

	tb fixture.TB
}

// NewHTTP returns a client for baseURL.
func NewHTTP(tb fixture.TB, baseURL string) *HTTP {
	transport := &http.Transport{DisableKeepAlives: true, DisableCompression: true}
	return &HTTP{URL: baseURL, Transport: transport, Timeout: 2 * fixture.Timeout, tb: tb}
}

// NewHeader converts name, value pairs.
func NewHeader(pairs ...string) http.Header {
	header := http.Header{}
	for pair := range slices.Chunk(pairs, 2) {
		header.Add(pair[0], pair[1])
	}
	return header
}

// SignNIP98 returns the name and value of a NIP-98 Authorization header.
func SignNIP98(key *nostr.SecretKey, method, url string, tags ...[]string) []string {
	e := fixture.Event(key, nostr.KindHTTPAuth, time.Now().Unix(), "", append(tags, []string{"u", url}, []string{"method", method})...)
	return []string{"Authorization", "Nostr " + base64.StdEncoding.EncodeToString([]byte(e.JSON))}
}

func (c *HTTP) roundTrip(ctx context.Context, method, path string, body io.Reader, headers []string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.URL+path, body)
	if err != nil {
		return nil, err
	}
	request.Header = NewHeader(headers...)
	request.Host = request.Header.Get("Host")
	return c.Transport.RoundTrip(request)
}

// Open sends a request and leaves the response body to the caller. Reading
// fails after c.Timeout, and when the test ends.
func (c *HTTP) Open(method, path string, body io.Reader, headers ...string) *http.Response {
	c.tb.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), c.Timeout)
	c.tb.Cleanup(cancel)
	response, err := c.roundTrip(ctx, method, path, body, headers)
	if err != nil {
		c.tb.Fatalf("%s %.200s: %v", method, path, err)
	}
	return response
}

// Try sends a request and reads the whole response, which must not be an SSE stream.
func (c *HTTP) Try(method, path, body string, headers ...string) (Response, error) {
	ctx, cancel := context.WithTimeout(context.Background(), c.Timeout)
	defer cancel()
	r := Response{tb: c.tb, route: fmt.Sprintf("%s %.200s", method, path)}
	response, err := c.roundTrip(ctx, method, path, strings.NewReader(body), headers)
	if err != nil {
		return r, fmt.Errorf("%s: %w", r.route, err)
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK && response.Header.Get("Content-Type") == "text/event-stream" {
		return r, fmt.Errorf("%s: unexpected SSE stream", r.route)
	}
	data, err := io.ReadAll(response.Body)
	r.Status, r.Header, r.Body = response.StatusCode, response.Header, string(data)
	return r, err
}

// Do is Try, and fails the test on an error.
func (c *HTTP) Do(method, path, body string, headers ...string) Response {
	c.tb.Helper()
	response, err := c.Try(method, path, body, headers...)
	fixture.Check(c.tb, err)
	return response
}

// Get is Do with the method GET.
func (c *HTTP) Get(path string, headers ...string) Response {
	c.tb.Helper()
	return c.Do(http.MethodGet, path, "", headers...)
}

// Post is Do with the method POST.
func (c *HTTP) Post(path, body string, headers ...string) Response {
	c.tb.Helper()
	return c.Do(http.MethodPost, path, body, headers...)
}

// Response is a complete HTTP response.
type Response struct {
	Status int
	Header http.Header
	Body   string

	tb    fixture.TB
	route string
}

// Expect asserts the status code, and that the body contains every substring.
func (r Response) Expect(status int, substrings ...string) Response {
	r.tb.Helper()
	if r.Status != status {
		r.tb.Fatalf("%s: status %d, expected %d: %.300s", r.route, r.Status, status, r.Body)
	}
	for _, substring := range substrings {
		if !strings.Contains(r.Body, substring) {
			r.tb.Errorf("%s: body does not contain %q: %.1000s", r.route, substring, r.Body)
		}
	}
	return r
}

// ExpectAbsent asserts that the body does not contain substring.
func (r Response) ExpectAbsent(substring string) {
	r.tb.Helper()
	if strings.Contains(r.Body, substring) {
		r.tb.Errorf("%s: body contains %q: %.1000s", r.route, substring, r.Body)
	}
}

// DecodeJSON unmarshals the body into target.
func (r Response) DecodeJSON(target any) {
	r.tb.Helper()
	if err := json.Unmarshal([]byte(r.Body), target); err != nil {
		r.tb.Fatalf("%s: %v in %.300s", r.route, err, r.Body)
	}
}
