package finder

import (
	"net/netip"
	"net/url"
	"strings"
	"testing"
)

var spellings = map[string]string{
	"wss://r.example.org":                 "wss://r.example.org",
	"WSS://R.Example.org:443/":            "wss://r.example.org",
	" wss://r.example.org/%20":            "wss://r.example.org", //nolint:gocritic // the space is the point
	"wss://@r.example.org":                "wss://r.example.org",
	"wss://me:secret@r.example.org/?a#b":  "wss://r.example.org",
	"wss://r.example.org.:0443\n":         "wss://r.example.org",
	"wss://r.example.org/inbox/":          "wss://r.example.org/inbox/",
	"wss://r.example.org/Inbox/a%2Fb?x=1": "wss://r.example.org/Inbox/a%2Fb",
	"ws://r.example.org:80":               "ws://r.example.org",
	"ws://r.example.org:443":              "ws://r.example.org:443",
	"wss://Bücher.example.org":            "wss://xn--bcher-kva.example.org",
	"wss://11.0.0.1:7777":                 "wss://11.0.0.1:7777",
	"wss://[::ffff:11.0.0.1]":             "wss://11.0.0.1",
	"wss://[2A00:0::1]:443":               "wss://[2a00::1]",
	"ws://abc.onion/":                     "ws://abc.onion",
}

var rejects = map[dropReason][]string{
	dropPrivate: {
		"wss://x", "ws://localhost", "ws://localhost.", "ws://a.localhost", "ws://umbrel.local:4848", "ws://db.internal",
		"ws://192.168.0.5:4848", "ws://10.0.0.1", "ws://172.16.0.1", "ws://127.0.0.1.", "ws://0.0.0.0", "ws://100.64.0.1",
		"ws://169.254.0.1", "ws://198.18.0.1", "ws://203.0.113.1", "ws://224.0.0.1", "ws://255.255.255.255", "ws://１２７。０。０。１",
		"ws://[::1]", "ws://[fd00::1]", "ws://[fe80::1%25eth0]", "ws://[2a00::1%25eth0]", "ws://[::ffff:10.0.0.1]",
		"ws://[64:ff9b::a00:1]", "ws://[2002:a00:1::]", "ws://[2001:db8::1]",
	},
	dropMalformed: {
		"", "wss://", "wss:///path", "r.example.org", "https://r.example.org", "wss://a..org", "wss://-a.org", "wss://a.org:0",
		"wss://a.org:65536", "wss://a.org/\x00", "wss://\xff.org", "ws://127.1", "ws://0x7f.0x1", "ws://2130706433", "ws://010.0.0.1",
		"wss://a.orgwss://b.org", "wss://a.org,wss://b.org", "wss://a.org/wss://b.org", "wss://a.org/ wss://b.org",
		"wss://a.org..", "wss://" + strings.Repeat("a", 64) + ".org", "wss://" + strings.Repeat("a.", 126) + "org",
		"wss://wss://a.org", "wss://a.org/%20wss%3A%2F%2Fb.org", "wss://a.org/" + strings.Repeat("x", maxURL),
	},
}

func TestEverySpellingOfARelayHasOneForm(t *testing.T) {
	for raw, expected := range spellings {
		if got := normalizeURL(raw); got.url != expected {
			t.Errorf("%q became %q (%v), expected %q", raw, got.url, got.dropReason, expected)
		}
	}
}

func TestPrivateAndMalformedURLsAreDroppedWithTheirReason(t *testing.T) {
	for expected, urls := range rejects {
		for _, raw := range urls {
			if got := normalizeURL(raw); got.dropReason != expected {
				t.Errorf("%q became %q (%v), expected %v", raw, got.url, got.dropReason, expected)
			}
		}
	}
}

func FuzzNormalise(f *testing.F) {
	for raw := range spellings {
		f.Add(raw)
	}
	for _, urls := range rejects {
		for _, raw := range urls {
			f.Add(raw)
		}
	}
	f.Fuzz(func(t *testing.T, raw string) {
		first := normalizeURL(raw)
		if first.dropReason != notDropped {
			return
		}
		if second := normalizeURL(first.url); second != first {
			t.Fatalf("%q became %q, and that %q (%v)", raw, first.url, second.url, second.dropReason)
		}
		u, err := url.Parse(first.url)
		if err != nil || (u.Scheme != "ws" && u.Scheme != "wss") || u.User != nil || strings.ContainsAny(first.url, "?# ") {
			t.Fatalf("%q became %q (%v)", raw, first.url, err)
		}
		if privateHost(u.Hostname()) {
			t.Fatalf("%q became the private %q", raw, first.url)
		}
	})
}

// privateHost is a second opinion, which shares no code with the normaliser.
func privateHost(host string) bool {
	if a, err := netip.ParseAddr(host); err == nil {
		return a.IsPrivate() || !a.IsGlobalUnicast() || a.Is4In6() || a.Zone() != ""
	}
	return !strings.Contains(host, ".") || strings.Trim(host, "0123456789.") == "" ||
		strings.HasSuffix(host, ".local") || strings.HasSuffix(host, ".localhost") || strings.HasSuffix(host, ".")
}
