package api

import (
	"cmp"
	"errors"
	"net/http"
	"strconv"
	"strings"

	"github.com/perch/perch/nostr"
)

const (
	problemType       = "application/problem+json"
	retryAfterSeconds = 2
)

// A problem is a refusal as RFC 9457 writes it.
type problem struct {
	Title  string       `json:"title"`
	Status int          `json:"status"`
	Detail string       `json:"detail"`
	Code   nostr.Prefix `json:"code" doc:"The refusal's NIP-01 prefix, such as invalid or auth-required."`
	Field  string       `json:"field,omitempty" doc:"The member, parameter or header at fault."`

	ID       *nostr.ID `json:"id,omitempty" doc:"The event that was refused."`
	Accepted *bool     `json:"accepted,omitempty" doc:"False, when an event was refused."`
	Message  string    `json:"message,omitempty" doc:"As in NIP-01's OK, when an event was refused."`
}

func (p *problem) Error() string { return string(p.Code) + ": " + p.Detail }

func newProblem(status int, code nostr.Prefix, field, detail string) *problem {
	return &problem{Title: http.StatusText(status), Status: status, Code: code, Field: field, Detail: detail}
}

// newInvalid reports one field of the request.
func newInvalid(status int, field, detail string) *problem {
	return newProblem(status, nostr.PrefixInvalid, field, field+": "+detail)
}

// newMalformed wraps an error of package nostr's parsers, which begins with the field at fault.
func newMalformed(err error) *problem {
	field, _, found := strings.Cut(err.Error(), ": ")
	if !found {
		field = "body"
	}
	return newProblem(http.StatusBadRequest, nostr.PrefixInvalid, field, err.Error())
}

func newMalformedEvent(err error) *problem {
	p := newMalformed(err)
	p.Accepted, p.Message = new(false), p.Error()
	return p
}

func newNotFound(field, detail string) *problem {
	return newProblem(http.StatusNotFound, "not-found", field, field+": "+detail)
}

func asProblem(err error) *problem {
	if p, ok := errors.AsType[*problem](err); ok {
		return p
	}
	cause := nostr.AsRefusal(err)
	p := newProblem(mapStatus(cause.Prefix), cause.Prefix, "", cause.Detail)
	if field, _, found := strings.Cut(cause.Detail, ": "); found && p.Code == nostr.PrefixInvalid && !strings.Contains(field, " ") {
		p.Field = field
	}
	return p
}

var statusByPrefix = map[nostr.Prefix]int{
	nostr.PrefixInvalid:      http.StatusBadRequest,
	nostr.PrefixUnsupported:  http.StatusBadRequest,
	nostr.PrefixAuthRequired: http.StatusUnauthorized,
	nostr.PrefixDuplicate:    http.StatusConflict,
	nostr.PrefixRateLimited:  http.StatusTooManyRequests,
	nostr.PrefixError:        http.StatusServiceUnavailable,
	nostr.PrefixClosed:       http.StatusServiceUnavailable,
}

// mapStatus returns 403 for blocked, restricted, pow, mute, and any prefix that an archive defines.
func mapStatus(prefix nostr.Prefix) int { return cmp.Or(statusByPrefix[prefix], http.StatusForbidden) }

// isRetryable reports whether the same request may succeed if simply sent again.
func isRetryable(status int) bool {
	return status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable
}

// toUnauthorized turns a fault in credentials into a 401. Overload stays what it is.
func toUnauthorized(err error, field string) error {
	if err == nil {
		return nil
	}
	p := asProblem(err)
	if p.Status == http.StatusBadRequest || p.Status == http.StatusUnauthorized {
		p.Status, p.Title, p.Field = http.StatusUnauthorized, http.StatusText(http.StatusUnauthorized), field
	}
	return p
}

func (p *problem) write(w http.ResponseWriter) {
	switch {
	case p.Status == http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", `Nostr, Bearer realm="channel"`)
	case isRetryable(p.Status):
		w.Header().Set("Retry-After", strconv.Itoa(retryAfterSeconds))
	}
	writeBody(w, p.Status, problemType, cacheNever, marshal(p))
}
