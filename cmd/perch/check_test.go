package main

import (
	"strings"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestCheckFailsOnAnArchiveAuthURLThatTheArchiveRejects(t *testing.T) {
	t.Parallel()
	const acceptedURL, rejectedURL = "wss://accepted.example", "wss://rejected.example"
	runCheck := func(archive *mockrelay.Relay, args ...string) result {
		return perch(append([]string{"check", "--archive-timeout", "30s", "--archive", archive.URL()}, args...)...)
	}
	for name, options := range map[string]mockrelay.Options{
		"challenge on connection": {Members: []nostr.PubKey{fixture.Key(1).PubKey()}},
		"challenge on demand":     {PrivateKinds: nostr.KindSet{Kinds: []nostr.Kind{nostr.KindGiftWrap}}},
	} {
		t.Run(name, func(t *testing.T) {
			options.AuthURLs, options.Sync = []string{acceptedURL}, true
			archive := mockrelay.Start(t, options)
			rejected := runCheck(archive, "--archive-auth-url", rejectedURL).expect(t, exitFailure, "archive-auth-url", rejectedURL, "wrong relay")
			if strings.Contains(rejected.stdout, "settings are valid") {
				t.Errorf("a failed check printed:\n%s", rejected.stdout)
			}
			runCheck(archive, "--archive-auth-url", rejectedURL, "--json").expect(t, exitFailure, `"url":"`+rejectedURL+`","accepted":false`)
			runCheck(archive, "--archive-auth-url", acceptedURL, "--public-url", rejectedURL).
				expect(t, 0, acceptedURL+" is accepted", rejectedURL+" is rejected")
			runCheck(archive, "--public-url", acceptedURL).expect(t, 0, archive.URL()+" is accepted", acceptedURL+" is accepted")
		})
	}
	withoutAuth := mockrelay.Start(t, mockrelay.Options{Sync: true})
	runCheck(withoutAuth, "--archive-auth-url", rejectedURL).expect(t, 0, "settings are valid", "auth       none")
}
