package archiveclient_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func membersOnly() mockrelay.Options {
	return mockrelay.Options{Members: []nostr.PubKey{fixture.Key(1).PubKey()}}
}

func TestTheKeyOpensReadsAndTheFeedButNeverWrites(t *testing.T) {
	r := startArchive(t, membersOnly(), archiveclient.Config{Key: fixture.Key(1)})
	r.relay.Add(newNote(1, "live"))
	r.feed.expectEntries(t, "up", "live")
	runConcurrently(20, func(int) { r.expectRelayResult(t, nostr.All()) })()
	if p := r.Profile(); !p.Gated || !p.UsesAuth || !p.Feed {
		t.Errorf("profile: %+v", p)
	}
	if verdict := r.publish(t, newSignedNote("")); verdict.Prefix() != nostr.PrefixAuthRequired {
		t.Errorf("a write got %+v", verdict)
	}
	_, err := r.dialDedicated(t, nil).Fetch(t.Context(), nostr.All())
	expectRefusal(t, err, nostr.PrefixAuthRequired)
	if n := r.relay.Counters().Auths; n != 2 {
		t.Errorf("authenticated %d times, expected once for reads and once for the feed", n)
	}
}

func TestWithoutAMembersKeyTheArchiveIsGatedAndReadsAreRefused(t *testing.T) {
	for name, c := range map[string]struct {
		cfg      archiveclient.Config
		expected nostr.Prefix
	}{
		"no key":         {archiveclient.Config{}, nostr.PrefixAuthRequired},
		"an unknown key": {archiveclient.Config{Key: fixture.Key(2)}, nostr.PrefixRestricted},
		"the wrong URL":  {archiveclient.Config{Key: fixture.Key(1), AuthURL: "wss://elsewhere.invalid"}, nostr.PrefixAuthRequired},
	} {
		t.Run(name, func(t *testing.T) {
			r := startArchive(t, membersOnly(), c.cfg)
			_, err := r.Fetch(t.Context(), nostr.All())
			expectRefusal(t, err, c.expected)
			if p := r.Profile(); !p.Gated || p.Feed {
				t.Errorf("profile: %+v", p)
			}
		})
	}
}

func TestADialledConnectionAuthenticatesAsItsCaller(t *testing.T) {
	r := startArchive(t, mockrelay.Options{PrivateKinds: nostr.KindSet{Kinds: []nostr.Kind{1059}}}, archiveclient.Config{})
	wrap := func(content string, to int) *nostr.Event {
		return fixture.Event(fixture.Key(9), 1059, 1, content, []string{"p", fixture.Key(to).PubKey().String()})
	}
	r.relay.Add(wrap("mine", 1), wrap("not mine", 2))
	challenges, heard := make(chan string, 1), &recorder{}
	c, err := r.Dial(t.Context(), http.Header{"X-Real-Ip": {"192.0.2.7"}}, func(challenge string) { challenges <- challenge })
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	subscribe := func() {
		if _, err := c.Subscribe(t.Context(), []nostr.Filter{fixture.Filter(`{"kinds":[1059]}`)}, heard); err != nil {
			t.Fatal(err)
		}
	}
	subscribe()
	heard.expectEntries(t, "closed:auth-required")
	answer := fixture.Sign(fixture.Key(1), nostr.AuthDraft(r.AuthURL(), <-challenges, time.Now().Unix()))
	if verdict, err := c.Authenticate(t.Context(), answer); err != nil || !verdict.Accepted {
		t.Fatalf("AUTH got %+v, %v", verdict, err)
	}
	subscribe()
	heard.expectEntries(t, "mine", "eose[]")
	if got := r.relay.Counters().Headers[2].Get("X-Real-Ip"); got != "192.0.2.7" || r.Profile().Gated {
		t.Errorf("the relay saw address %q; gated: %v", got, r.Profile().Gated)
	}
	r.relay.Cut()
	<-c.Done()
	heard.expectEntries(t, "closed:error")
}

func TestCredentialsInTheURLReachTheArchiveAndNothingElse(t *testing.T) {
	relay := mockrelay.Start(t, mockrelay.Options{})
	var logged bytes.Buffer
	registry := prometheus.NewRegistry()
	cfg := archiveclient.Config{
		URL:     "ws://secret-user:secret-word@" + relay.Addr() + "/?token=secret-token",
		Log:     slog.New(slog.NewTextHandler(&logged, &slog.HandlerOptions{Level: slog.LevelDebug})),
		Metrics: archiveclient.NewMetrics(registry),
	}
	a := archiveclient.New(cfg)
	ctx, stop := context.WithCancel(t.Context())
	wait := runConcurrently(1, func(int) { a.Run(ctx, &recorder{}) })
	<-a.Ready()
	relay.Cut()
	fixture.WaitUntil(t, "dials have failed", func() bool { return relay.Counters().Rejected > 2 })
	_, published := a.Publish(ctx, newSignedNote(""))
	metrics, _ := registry.Gather()
	malformed := archiveclient.Probe(ctx, archiveclient.Config{URL: "ws://secret-user:secret/word@" + relay.Addr()})
	shown := fmt.Sprint(published, metrics, a.Profile(), a.Name(), a.AuthURL(), archiveclient.Probe(ctx, cfg), malformed)
	stop()
	wait()
	if shown += logged.String(); strings.Contains(shown, "secret") || !strings.Contains(logged.String(), relay.Addr()) {
		t.Errorf("shown: %s", shown)
	}
	if relay.Counters().Headers[0].Get("Authorization") == "" {
		t.Error("the archive got no credentials")
	}
}
