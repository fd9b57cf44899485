// Package client talks to a perch node over its HTTP and SSE API.
//
// It checks the id of every event that it receives. It does not check
// signatures: call Event.Verify on those from a node that you do not trust.
package client

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/perch/perch/nostr"
)

// maxProblemBytes bounds what is read of a refusal, which may be a proxy's error page.
const maxProblemBytes = 64 << 10

// Client is a node's API. It is safe for concurrent use.
type Client struct {
	// URL is the node's public address, such as https://relay.example.com.
	URL string
	// HTTP makes the requests; nil means http.DefaultClient. Its Timeout, if it
	// has one, cuts streams too.
	HTTP *http.Client
	// Key, if set, signs each request as NIP-98 describes.
	Key *nostr.SecretKey

	token string // a channel's, which replaces Key
}

// Answer is the result of a query.
type Answer struct {
	Events []*nostr.Event `json:"events"`
	// Complete is false when the answer may lack events.
	Complete bool     `json:"complete"`
	Hints    []string `json:"hints"`
	// FilterID marks the messages that follow on a channel.
	FilterID string `json:"filter_id"`
}

// Problem is a node's refusal.
type Problem struct {
	Status int          `json:"status"`
	Code   nostr.Prefix `json:"code"`
	Detail string       `json:"detail"`
	Field  string       `json:"field"`
}

func (p *Problem) Error() string { return fmt.Sprintf("%s: %s (HTTP %d)", p.Code, p.Detail, p.Status) }

// Temporary reports whether the same request may succeed later.
func (p *Problem) Temporary() bool {
	return p.Status == http.StatusTooManyRequests || p.Status >= http.StatusInternalServerError
}

// Query returns the stored events that match any of the filters.
func (c *Client) Query(ctx context.Context, filters ...nostr.Filter) (answer Answer, err error) {
	err = c.call(ctx, http.MethodPost, "/v1/query", encodeFilters(filters), &answer)
	return answer, err
}

// Event returns one event. If it is known to be absent, the error is a Problem with status 404.
func (c *Client) Event(ctx context.Context, id nostr.ID) (e *nostr.Event, err error) {
	if err := c.call(ctx, http.MethodGet, "/v1/events/"+id.String(), nil, &e); err != nil {
		return nil, err
	}
	if e == nil || e.ID != id {
		return nil, fmt.Errorf("requested event %s, and received another", id)
	}
	return e, nil
}

// Publish returns nil once the event is stored, and a Problem if it is refused.
func (c *Client) Publish(ctx context.Context, e *nostr.Event) error {
	return c.call(ctx, http.MethodPost, "/v1/events", []byte(e.JSON), nil)
}

func encodeFilters(filters []nostr.Filter) []byte {
	encoded, _ := json.Marshal(filters, jsontext.AllowDuplicateNames(true)) // the node reports an invalid filter
	return encoded
}

func (c *Client) httpClient() *http.Client { return cmp.Or(c.HTTP, http.DefaultClient) }

func (c *Client) resolveURL(path string) string { return strings.TrimRight(c.URL, "/") + path }

func (c *Client) call(ctx context.Context, method, path string, body []byte, answer any) error {
	request, err := http.NewRequestWithContext(ctx, method, c.resolveURL(path), bytes.NewReader(body))
	if err != nil {
		return err
	}
	headers, err := c.buildAuthHeaders(method, path, body)
	if err != nil {
		return err
	}
	for name, value := range headers {
		request.Header.Set(name, value)
	}
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	response, err := c.httpClient().Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode >= http.StatusMultipleChoices {
		return readProblem(response)
	}
	if answer == nil {
		return nil // Close drains the body
	}
	if err := json.UnmarshalRead(response.Body, answer); err != nil {
		return fmt.Errorf("reading the answer to %s %s: %w", method, path, err)
	}
	return nil
}

func readProblem(response *http.Response) *Problem {
	var p Problem
	if err := json.UnmarshalRead(io.LimitReader(response.Body, maxProblemBytes), &p); err != nil || p.Code == "" {
		p = Problem{Code: nostr.PrefixError, Detail: http.StatusText(response.StatusCode)}
	}
	p.Status = response.StatusCode
	return &p
}

// buildAuthHeaders returns the authorization headers for a request.
func (c *Client) buildAuthHeaders(method, path string, body []byte) (map[string]string, error) {
	if c.token != "" {
		return map[string]string{"Authorization": "Bearer " + c.token}, nil
	}
	if c.Key == nil {
		return map[string]string{}, nil
	}
	tags := [][]string{{"u", c.resolveURL(path)}, {"method", method}}
	if body != nil {
		sum := sha256.Sum256(body)
		tags = append(tags, []string{"payload", hex.EncodeToString(sum[:])})
	}
	e, err := c.Key.Sign(nostr.Draft{Kind: nostr.KindHTTPAuth, CreatedAt: time.Now().Unix(), Tags: tags})
	if err != nil {
		return nil, err
	}
	return map[string]string{"Authorization": "Nostr " + base64.StdEncoding.EncodeToString([]byte(e.JSON))}, nil
}
