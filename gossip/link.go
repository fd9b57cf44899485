package gossip

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"
)

// The link is HTTP/1.1 in mutual TLS. Each stream has a connection to itself,
// so a large answer or a slow client never blocks a feed. The call is named in
// a header, which leaves the URL of a forwarded request as it was.
const (
	headerCall    = "Perch-Link-Call"    // a callHeader, as JSON
	headerRefused = "Perch-Link-Refused" // a key of refusalErrors

	callFeed    = "feed"
	callAck     = "ack"
	callAsk     = "ask"
	callForward = "forward"
)

// callHeader describes a request on the link.
type callHeader struct {
	Call, From, To, Group string
	Position              position `json:",omitzero"` // callFeed and callAck
	IsWiped               bool     `json:",omitzero"` // callFeed: a change of group dropped the data up to Position
	RemoteAddr            string   `json:",omitzero"` // callForward: the client's
}

var (
	errOtherGroup   = errors.New("the peer belongs to another group")
	errOtherNode    = errors.New("another node now has the peer's address")
	errGroupChanged = errors.New("this node's group has changed")
	errTooLarge     = fmt.Errorf("message over %d bytes", MaxMessage)

	refusalErrors = map[dropReason]error{dropOtherGroup: errOtherGroup, dropOtherNode: errOtherNode}
)

// endpoint is a member at one address.
type endpoint struct {
	cluster *Cluster
	peer    *peer
	address string
	ctx     context.Context // ends when the member or this node leaves
	cancel  context.CancelFunc
}

// route is an endpoint, within one generation of this node.
type route struct {
	*endpoint
	generation generation
}

func (e *endpoint) newRoute() route { return route{e, e.cluster.feed.getGeneration()} }

func (r route) isStale() bool { return r.cluster.feed.getGeneration() != r.generation }

func (r route) setCallHeader(request *http.Request, header callHeader) {
	header.From, header.To, header.Group = r.cluster.cfg.Name, r.peer.name, r.generation.group
	encoded, _ := json.Marshal(header) // strings and integers always encode
	request.Header.Set(headerCall, string(encoded))
}

// call returns only a successful response.
func (r route) call(ctx context.Context, header callHeader, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+r.address, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	r.setCallHeader(request, header)
	response, err := r.cluster.transport.RoundTrip(request)
	if err != nil || response.StatusCode == http.StatusOK {
		return response, err
	}
	defer response.Body.Close()
	reason, _ := io.ReadAll(io.LimitReader(response.Body, 1024))
	return nil, cmp.Or(parseRefusal(response), fmt.Errorf("the peer answered %s: %s", response.Status, bytes.TrimSpace(reason)))
}

// exchange is call for a response that is one message.
func (r route) exchange(ctx context.Context, timeout time.Duration, header callHeader, body []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	response, err := r.call(ctx, header, body)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return readMessage(response.Body, response.ContentLength)
}

func parseRefusal(response *http.Response) error {
	return refusalErrors[dropReason(response.Header.Get(headerRefused))]
}

// readMessage reads a request or response body, whose length is always stated.
func readMessage(body io.Reader, length int64) ([]byte, error) {
	if length < 0 || length > MaxMessage {
		return nil, errTooLarge
	}
	message := make([]byte, length)
	_, err := io.ReadFull(body, message)
	return message, err
}

// getAskTimeout allows for MaxMessage each way over a slow link.
func (t Timing) getAskTimeout() time.Duration { return 12 * t.Timeout }
