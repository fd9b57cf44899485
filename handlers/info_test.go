package handlers

import (
	"encoding/json"
	"net/url"
	"slices"
	"testing"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestRelayInfoListsHTTPNIPsOnlyWhereTheyAreServed(t *testing.T) {
	archiveNIPs := nostr.NIPs{5, 50, 86, 96, 98}
	archive := mockrelay.Start(t, mockrelay.Options{Info: nostr.RelayInfo{Name: "archive", SupportedNIPs: archiveNIPs}})
	edgeConfig := edge.Config{Archives: []edge.ArchiveConfig{{URL: archive.URL()}}}
	for name, c := range map[string]struct {
		nodeConfig edge.Config
		proxyHTTP  *url.URL
		expected   nostr.NIPs
	}{
		"standalone":           {expected: nostr.NIPs{98}},
		"edge":                 {nodeConfig: edgeConfig, expected: nostr.NIPs{50}},
		"edge with proxy-http": {nodeConfig: edgeConfig, proxyHTTP: &url.URL{Scheme: "http", Host: archive.Addr()}, expected: archiveNIPs},
	} {
		t.Run(name, func(t *testing.T) {
			s := startNode(t, c.nodeConfig, Config{ProxyHTTP: c.proxyHTTP})
			fixture.WaitUntil(t, "the archive's NIP-11 document is loaded", func() bool {
				return c.nodeConfig.Archives == nil || s.Info(true).Name == "archive"
			})
			var info nostr.RelayInfo
			fixture.Check(t, json.Unmarshal([]byte(s.HTTP.Get("/", "Accept", relayInfoType).Body), &info))
			listed := slices.DeleteFunc(slices.Clone(archiveNIPs), func(nip int) bool { return !info.SupportedNIPs.Has(nip) })
			if !slices.Equal(listed, c.expected) || !info.SupportedNIPs.Has(67) {
				t.Errorf("got NIPs %v; expected 67, and %v out of %v", info.SupportedNIPs, c.expected, archiveNIPs)
			}
		})
	}
}
