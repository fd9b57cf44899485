package admin

import (
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/perch/perch/internal/refusal"
)

// contentPolicy lets the dashboard load its own files and ask its own port.
// With no Trusted Types policy allowed, no string can be parsed as markup.
const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// access says who may purge, run a filter and take profiles.
type access string

const (
	accessOpen  access = "open"
	accessToken access = "token"
	accessOff   access = "off"
)

func checkGuardConfig(cfg Config) error {
	if slices.ContainsFunc(cfg.Hosts, func(host string) bool { return host == "" || strings.ContainsAny(host, "/@*? ") }) {
		return errors.New("an admin host must be a bare name such as perch.internal, with no scheme, path or wildcard")
	}
	if strings.ContainsFunc(cfg.Token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return errors.New("the admin token must be printable ASCII without spaces, because it travels in a header")
	}
	return nil
}

func selectAccess(cfg Config) access {
	if cfg.Token != "" {
		return accessToken
	}
	if bound, err := netip.ParseAddrPort(cfg.Listen.String()); err == nil && bound.Addr().IsLoopback() {
		return accessOpen
	}
	return accessOff
}

// normalizeHost drops a Host header's port, which a tunnel or a proxy may have changed.
func normalizeHost(host string) string {
	return strings.TrimSuffix(strings.ToLower((&url.URL{Host: host}).Hostname()), ".")
}

// isAllowedHost reports whether a name is the operator's. A page can point its own name
// at this port (DNS rebinding), but it cannot do that with an IP address.
func (s *server) isAllowedHost(name string) bool {
	_, err := netip.ParseAddr(name)
	isListed := slices.ContainsFunc(s.Hosts, func(host string) bool { return normalizeHost(host) == name })
	return err == nil || name == "localhost" || isListed
}

// protectPort refuses cross-site requests on every route.
func (s *server) protectPort(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header := w.Header()
		header.Set("Content-Security-Policy", contentPolicy)
		header.Set("Cross-Origin-Resource-Policy", "same-origin")
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Cache-Control", "no-store")

		// The check passes every GET, and here a GET can start a profile.
		asWrite := *r
		asWrite.Method = http.MethodPost
		switch name := normalizeHost(r.Host); {
		case !s.isAllowedHost(name):
			s.Node.RecordRefusal(refusal.AdminForeignHost)
			writeError(w, http.StatusForbidden, fmt.Sprintf("%.100q is not a name of this admin port: use its IP address, or add the name with --admin-host", name))
		case http.NewCrossOriginProtection().Check(&asWrite) != nil:
			s.Node.RecordRefusal(refusal.AdminCrossSite)
			writeError(w, http.StatusForbidden, "the admin port refuses requests and links from other sites: type its address into the browser")
		default:
			next.ServeHTTP(w, r)
		}
	})
}

// protectAction authorizes a request that changes the node or makes it do work.
func (s *server) protectAction(next http.HandlerFunc) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case s.actions == accessOff:
			s.Node.RecordRefusal(refusal.AdminActionsOff)
			writeError(w, http.StatusForbidden, "actions are off, because the admin port is bound beyond loopback and --admin-token is not set")
		case s.actions == accessToken && !s.hasValidToken(r):
			s.Node.RecordRefusal(refusal.AdminBadToken)
			w.Header().Set("WWW-Authenticate", `Bearer realm="perch admin"`)
			writeError(w, http.StatusUnauthorized, "the admin token is missing or wrong: send it as Authorization: Bearer")
		default:
			next(w, r)
		}
	})
}

func (s *server) hasValidToken(r *http.Request) bool {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	// Hashed, so that the comparison does not reveal the token's length.
	given, expected := sha256.Sum256([]byte(token)), sha256.Sum256([]byte(s.Token))
	return subtle.ConstantTimeCompare(given[:], expected[:]) == 1 && strings.EqualFold(scheme, "Bearer")
}
