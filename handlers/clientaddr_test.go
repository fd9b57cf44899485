package handlers

import (
	"net/http"
	"net/netip"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/test/testclient"
)

func TestOnlyATrustedProxyNamesTheClient(t *testing.T) {
	const forwarded = "X-Forwarded-For"
	trusted := []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8"), netip.MustParsePrefix("fdaa::/16")}
	for name, row := range map[string]struct {
		peer, believed string
		header         []string
		expected       string
	}{
		"an untrusted peer":         {"192.0.2.1:1", forwarded, []string{forwarded, "198.51.100.1"}, "192.0.2.1"},
		"no header":                 {"10.0.0.1:1", forwarded, nil, "10.0.0.1"},
		"a made-up first hop":       {"10.0.0.1:1", forwarded, []string{forwarded, "198.51.100.1, 192.0.2.1"}, "192.0.2.1"},
		"a made-up trusted hop":     {"10.0.0.1:1", forwarded, []string{forwarded, "10.9.9.9, 192.0.2.1"}, "192.0.2.1"},
		"two proxies, two lines":    {"10.0.0.1:1", forwarded, []string{forwarded, "198.51.100.1", forwarded, "192.0.2.1,10.0.0.2"}, "192.0.2.1"},
		"a client inside":           {"10.0.0.1:1", forwarded, []string{forwarded, "10.0.0.3, 10.0.0.2"}, "10.0.0.3"},
		"an unreadable hop":         {"10.0.0.1:1", forwarded, []string{forwarded, "198.51.100.1, unknown"}, "10.0.0.1"},
		"a port":                    {"10.0.0.1:1", forwarded, []string{forwarded, "192.0.2.1:4000"}, "192.0.2.1"},
		"IPv6 in brackets":          {"[fdaa::1%eth0]:1", forwarded, []string{forwarded, "[2001:db8::1]"}, "2001:db8::1"},
		"IPv4 inside IPv6":          {"[::ffff:10.0.0.1]:1", forwarded, []string{forwarded, "::ffff:192.0.2.1"}, "192.0.2.1"},
		"another header":            {"10.0.0.1:1", "fly-client-ip", []string{"Fly-Client-IP", "192.0.2.1", forwarded, "198.51.100.1"}, "192.0.2.1"},
		"a header not configured":   {"10.0.0.1:1", forwarded, []string{"Fly-Client-IP", "192.0.2.1"}, "10.0.0.1"},
		"a peer without an address": {"@", forwarded, []string{forwarded, "192.0.2.1"}, "invalid IP"},
	} {
		h := Handler{config: Config{TrustedProxies: trusted, ClientIPHeader: row.believed}}
		if got := h.clientAddr(&http.Request{RemoteAddr: row.peer, Header: testclient.NewHeader(row.header...)}); got.String() != row.expected {
			t.Errorf("%s: got %s, expected %s", name, got, row.expected)
		}
	}
}

func TestVaryingTheForwardedAddressHelpsOnlyATrustedProxy(t *testing.T) {
	limits := edge.DefaultLimits()
	limits.ConnectionsPerAddress = 1
	for expected, trusted := range map[int][]netip.Prefix{
		http.StatusTooManyRequests:    nil,
		http.StatusSwitchingProtocols: {netip.MustParsePrefix("127.0.0.0/8")},
	} {
		s := startNode(t, edge.Config{Limits: limits}, Config{TrustedProxies: trusted})
		first, _ := s.dialConn("/", "X-Forwarded-For", "192.0.2.1")
		s.expectRelay(first)
		if _, got := s.dialConn("/", "X-Forwarded-For", "192.0.2.2"); got != expected {
			t.Errorf("trusting %v: got status %d, expected %d", trusted, got, expected)
		}
	}
}
