package archiveclient_test

import (
	"context"
	"errors"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestProbeReportsWhatARelayDoesAndWritesNothing(t *testing.T) {
	type report = archiveclient.Report
	const none, optional, required = archiveclient.AuthNone, archiveclient.AuthOptional, archiveclient.AuthRequired
	for name, c := range map[string]struct {
		options  mockrelay.Options
		key      *nostr.SecretKey
		expected report
	}{
		"plain": {expected: report{Feed: true, Auth: none}},
		"capped below what it states": {
			options:  mockrelay.Options{PageCap: 4, Sync: true, Info: newRelayInfo(nostr.Limitation{MaxLimit: 500})},
			expected: report{Feed: true, Auth: none, Sync: true, PageCap: 4, PageCapSeen: true},
		},
		"with too few events to show its cap": {
			options:  mockrelay.Options{Hints: true, Info: newRelayInfo(nostr.Limitation{MaxLimit: 500})},
			expected: report{Feed: true, Auth: none, Hints: true, PageCap: 500},
		},
		"without a feed": {
			options:  mockrelay.Options{Feed: mockrelay.FeedRefused, PrivateKinds: nostr.KindSet{Kinds: []nostr.Kind{4}}},
			expected: report{Auth: optional, FeedError: "blocked: a filter must name something"},
		},
		"for members": {
			options:  membersOnly(),
			expected: report{Auth: required, Error: "auth-required: members only", FeedError: "auth-required: members only"},
		},
		"for members, with a key": {membersOnly(), fixture.Key(1), report{Feed: true, Auth: required, KeyAccepted: true}},
	} {
		t.Run(name, func(t *testing.T) {
			relay := mockrelay.Start(t, c.options)
			relay.Add(newNotes(10)...)
			got := archiveclient.Probe(t.Context(), archiveclient.Config{URL: relay.URL(), Key: c.key, Timeout: fixture.Timeout})
			c.expected.URL, c.expected.Reachable, c.expected.Latency, c.expected.Info = relay.URL(), true, got.Latency, got.Info
			if got != c.expected || got.Info == nil || got.Latency <= 0 || relay.Counters().Writes != 0 {
				t.Errorf("got  %+v\nwant %+v", got, c.expected)
			}
		})
	}
}

func TestProbeConnectsOnlyThroughTheGivenClient(t *testing.T) {
	relay := mockrelay.Start(t, mockrelay.Options{})
	guarded := &http.Client{Transport: &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("address not allowed")
	}}}
	got := archiveclient.Probe(t.Context(), archiveclient.Config{URL: relay.URL(), HTTPClient: guarded})
	if n := relay.Counters(); got.Reachable || !strings.Contains(got.Error, "not allowed") || len(n.Headers)+n.InfoRequests > 0 {
		t.Errorf("report: %+v", got)
	}
}
