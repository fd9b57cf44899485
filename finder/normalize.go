package finder

import (
	"cmp"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/net/idna"
)

const (
	maxRawURL = 2048 // as written, with a query that is then dropped
	maxURL    = 512
)

// dnsProfile is idna.Lookup with the limits of DNS on the lengths of a name and its labels.
var dnsProfile = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.VerifyDNSLength(true))

var defaultPorts = map[string]string{"ws": "80", "wss": "443", "http": "80", "https": "443"}

// relay is a normalized relay URL, or the reason for dropping it.
type relay struct {
	url        string
	network    Network
	dropReason dropReason
}

// hasRelayScheme reports whether s starts as a relay's URL does, after any white space.
func hasRelayScheme(s string) bool {
	s = strings.TrimLeftFunc(s, unicode.IsSpace)
	return len(s) > len("wss://") && s[0]|0x20 == 'w' && s[1]|0x20 == 's' &&
		(s[2:5] == "://" || (s[2]|0x20 == 's' && s[3:6] == "://"))
}

// normalizeURL returns the canonical form of a relay's URL, or the reason for dropping it.
func normalizeURL(raw string) relay {
	raw = strings.TrimSpace(raw)
	if len(raw) > maxRawURL || !hasRelayScheme(raw) || strings.ContainsFunc(raw, unicode.IsSpace) {
		return relay{dropReason: dropMalformed}
	}
	u, err := url.Parse(raw)
	if err != nil || strings.Contains(u.Host+u.Path, "://") { // several URLs run together
		return relay{dropReason: dropMalformed}
	}
	host, reason := normalizeHost(u.Hostname())
	if reason != notDropped {
		return relay{dropReason: reason}
	}
	port, ok := normalizePort(u.Scheme, u.Port())
	bracketed := strings.HasPrefix(u.Host, "[")
	if !ok || (!bracketed && strings.Contains(u.Hostname(), ":")) {
		return relay{dropReason: dropMalformed}
	}
	address := u.Scheme + "://" + host + port + normalizePath(u.EscapedPath())
	if len(address) > maxURL {
		return relay{dropReason: dropMalformed}
	}
	return relay{url: address, network: getNetwork(host)}
}

func normalizeHost(host string) (string, dropReason) {
	if !strings.Contains(host, ":") {
		// This comes first because it turns full-width digits into an address.
		ascii, err := idna.Lookup.ToASCII(host)
		host = strings.TrimSuffix(ascii, ".")
		// Bytes that are not UTF-8 can yield punycode that does not decode.
		if again, againErr := dnsProfile.ToASCII(host); err != nil || againErr != nil || again != host {
			return "", dropMalformed
		}
	}
	if a, err := netip.ParseAddr(host); err == nil {
		switch a = a.Unmap(); {
		case !isPublicAddress(a):
			return "", dropPrivate
		case a.Is6():
			return "[" + a.String() + "]", notDropped
		}
		return a.String(), notDropped
	}
	switch {
	// Some resolvers read 127.1 and 0x7f.0x1 as addresses. No top-level domain starts with a digit.
	case strings.Contains(host, ":") || getTopLevelDomain(host) < "a":
		return "", dropMalformed
	case isPrivateName(host):
		return "", dropPrivate
	}
	return host, notDropped
}

// normalizePort returns ":port", or nothing for the scheme's default.
func normalizePort(scheme, port string) (string, bool) {
	n, err := strconv.ParseUint(cmp.Or(port, defaultPorts[scheme]), 10, 16)
	if port = strconv.FormatUint(n, 10); port == defaultPorts[scheme] {
		return "", true
	}
	return ":" + port, err == nil && n != 0
}

// normalizePath drops a lone slash, and the trailing spaces that some clients escape rather than trim.
func normalizePath(path string) string {
	for strings.HasSuffix(path, "%20") {
		path = strings.TrimSuffix(path, "%20")
	}
	if path == "/" {
		return ""
	}
	return path
}
