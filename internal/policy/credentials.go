package policy

import (
	"crypto/sha256"
	"encoding/hex"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

const (
	authWindow     = 10 * time.Minute // NIP-42
	httpAuthWindow = time.Minute      // NIP-98
	maxKeys        = 32               // on one connection
)

// CheckAuth checks a NIP-42 event, except for its challenge.
func (r *Rules) CheckAuth(id *Identity, e *nostr.Event) error {
	if err := r.checkCredential(id, e, nostr.KindAuth, authWindow); err != nil {
		return err
	}
	relay, _ := e.Tag("relay")
	if !slices.ContainsFunc(r.RelayURLs, func(name string) bool { return nostr.SameRelay(relay, name) }) {
		// It may be an answer that the client gave to another relay.
		return r.RefuseCredential("relay: %.200q is not %s, nor a name that it accepts (accept-auth-for)", relay, r.RelayURLs[0])
	}
	return nil
}

// CheckHTTPAuth checks a NIP-98 event against its request.
func (r *Rules) CheckHTTPAuth(id *Identity, e *nostr.Event, method, requestURI string, body []byte) error {
	if err := r.checkCredential(id, e, nostr.KindHTTPAuth, httpAuthWindow); err != nil {
		return err
	}
	signedURL, _ := e.Tag("u")
	signedMethod, _ := e.Tag("method")
	payload, hasPayload := e.Tag("payload")
	sum := sha256.Sum256(body)
	expectedURL := "http" + strings.TrimRight(r.RelayURLs[0][len("ws"):], "/") + requestURI
	switch {
	case !isSameRequestURL(signedURL, expectedURL):
		return r.RefuseCredential("u: %.200q is not this request's URL, %.200q", signedURL, expectedURL)
	case !strings.EqualFold(signedMethod, method):
		return r.RefuseCredential("method: %.16q is not this request's method", signedMethod)
	case hasPayload && !strings.EqualFold(payload, hex.EncodeToString(sum[:])):
		return r.RefuseCredential("payload: is not the SHA-256 of this request's body")
	}
	return nil
}

func isSameRequestURL(signed, expected string) bool {
	a, errA := url.Parse(signed)
	b, errB := url.Parse(expected)
	return errA == nil && errB == nil && a.Scheme == b.Scheme && a.RawQuery == b.RawQuery && nostr.SameRelay(signed, expected)
}

// checkCredential checks what NIP-42 and NIP-98 have in common.
func (r *Rules) checkCredential(id *Identity, e *nostr.Event, kind nostr.Kind, window time.Duration) error {
	now, tolerance := r.Now().Unix(), int64(window.Seconds())
	if e.Kind != kind {
		return r.RefuseCredential("kind: must be %d", kind)
	}
	if e.CreatedAt < now-tolerance || e.CreatedAt > now+tolerance {
		return r.RefuseCredential("created_at: is more than %s from this node's time", window)
	}
	if err := r.CheckKeyCount(id.Keys(), e.PubKey); err != nil || e.Verify() {
		return err
	}
	return r.RefuseCredential("sig: is not the author's signature")
}

// CheckKeyCount refuses to add a key to those of one connection if they are too many.
func (r *Rules) CheckKeyCount(keys []nostr.PubKey, added nostr.PubKey) error {
	if len(keys) >= maxKeys && !slices.Contains(keys, added) {
		return r.Refusals.Refuse(refusal.MaxKeys, nostr.PrefixRestricted, "at most %d keys may authenticate on one connection", maxKeys)
	}
	return nil
}

// RefuseCredential records and returns the refusal of a NIP-42 or NIP-98 event.
func (r *Rules) RefuseCredential(format string, args ...any) nostr.Refusal {
	return r.Refusals.Refuse(refusal.BadCredential, nostr.PrefixInvalid, format, args...)
}
