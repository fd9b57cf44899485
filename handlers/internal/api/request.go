package api

import (
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/handlers/internal/inbound"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// readTimeout is how long a client may take to send a body.
const readTimeout = 30 * time.Second

// A call is a request to a route. withSession sets the fields after r.
type call struct {
	w       http.ResponseWriter
	r       *http.Request
	body    []byte
	session *edge.Session
	channel *mailbox // nil unless the request has a channel's token
}

// reject charges the caller's rate limit for a malformed request.
func (c call) reject(p *problem) error { return cmp.Or[error](c.session.ChargeMalformed(), p) }

// withSession runs a route's handler with the session of the channel whose token
// the request has, or else with one that lasts for this request.
func (a *API) withSession(route route) handler {
	return func(c call) (err error) {
		token, hasToken := getCredentials(c.r, "Bearer")
		if hasToken {
			c.channel = a.findChannel(token)
		}
		if c.channel != nil {
			c.session = c.channel.session
		} else {
			if c.session, err = a.node.Open(a.clientAddr(c.r), nil); err != nil {
				return err
			}
			defer c.session.Close()
			if hasToken {
				a.node.RecordRefusal(refusal.UnknownToken)
				return c.reject(newChannelRequired("this token's channel has ended, or never was"))
			}
		}
		if c.r.Method == http.MethodPost {
			reservation := a.config.MessageBudget.NewReservation(a.clientAddr(c.r), !a.node.Limits().NoRateLimit)
			defer reservation.Release()
			if c.body, err = a.readBody(c, &reservation); err != nil {
				c.w.Header().Set("Connection", "close") // or the server would first wait for the rest
				return err
			}
		}
		if err := c.authenticate(); err != nil {
			return err
		}
		if route.needsToken && c.channel == nil {
			return c.reject(newChannelRequired("send a channel's token as Bearer"))
		}
		return route.handle(c)
	}
}

func newChannelRequired(detail string) *problem {
	return newProblem(http.StatusUnauthorized, nostr.PrefixAuthRequired, "Authorization",
		"Authorization: "+detail+"; GET /v1/channel opens one")
}

// limitBodyTime sets a deadline that the server lifts once the body has been
// read. It applies to a refused request too, whose body the server reads and discards.
func limitBodyTime(w http.ResponseWriter, r *http.Request) {
	if r.ContentLength != 0 {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(readTimeout))
	}
}

// readBody holds memory in proportion to what has arrived, not to what was announced.
func (a *API) readBody(c call, reservation *inbound.Reservation) ([]byte, error) {
	limit := a.node.Limits().MaxMessage
	if c.r.ContentLength > int64(limit) {
		return nil, a.refuseTooLarge(c, http.StatusRequestEntityTooLarge, "body")
	}
	maxSize := limit + 1 // the spare byte is for the read that finds the end
	if c.r.ContentLength > 0 {
		maxSize = int(c.r.ContentLength) + 1
	}
	var body []byte
	for {
		if len(body) == cap(body) {
			size := min(max(2*len(body), inbound.FreeMessageBytes), maxSize)
			if !reservation.Grow(size - inbound.FreeMessageBytes) {
				a.node.RecordRefusal(refusal.NoRoomForMessage)
				return nil, newProblem(http.StatusServiceUnavailable, nostr.PrefixError, "body", "too many large messages are arriving at once")
			}
			body = append(make([]byte, 0, size), body...)
		}
		n, err := c.r.Body.Read(body[len(body):cap(body)])
		switch body = body[:len(body)+n]; {
		case len(body) == maxSize:
			return nil, a.refuseTooLarge(c, http.StatusRequestEntityTooLarge, "body")
		case err == nil:
		case errors.Is(err, io.EOF):
			return body, nil
		case errors.Is(err, os.ErrDeadlineExceeded):
			a.node.RecordRefusal(refusal.SlowBody)
			return nil, c.reject(newInvalid(http.StatusRequestTimeout, "body", "did not arrive within "+readTimeout.String()))
		default:
			return nil, c.reject(newInvalid(http.StatusBadRequest, "body", "was cut short"))
		}
	}
}

func (a *API) refuseTooLarge(c call, status int, field string) error {
	a.node.RecordRefusal(refusal.MessageTooLarge)
	return c.reject(newInvalid(status, field, fmt.Sprintf("more than the limit of %d bytes (max-message)", a.node.Limits().MaxMessage)))
}

// getCredentials returns what follows the scheme in the Authorization header.
func getCredentials(r *http.Request, scheme string) (string, bool) {
	given, rest, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	return strings.TrimSpace(rest), strings.EqualFold(given, scheme)
}

// authenticate authenticates the session if the request is signed as NIP-98 describes.
func (c call) authenticate() error {
	encoded, signed := getCredentials(c.r, "Nostr")
	if !signed {
		return nil
	}
	// NIP-98's own example has no padding, and most libraries add it.
	data, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(encoded, "="))
	if err != nil {
		return c.reject(newInvalid(http.StatusUnauthorized, "Authorization", "the event is not in base64"))
	}
	e, err := nostr.ParseEvent(data)
	if err != nil {
		return c.reject(newInvalid(http.StatusUnauthorized, "Authorization", err.Error()))
	}
	return toUnauthorized(c.session.AuthenticateHTTP(e, c.r.Method, c.r.URL.RequestURI(), c.body), "Authorization")
}
