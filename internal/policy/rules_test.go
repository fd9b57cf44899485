package policy

import (
	"testing"
	"time"

	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

const relayURL, now = "wss://relay.example.org", 1_700_000_000

var alice, bob, carol = fixture.Key(1), fixture.Key(2), fixture.Key(3)

func newTestRules() *Rules {
	return &Rules{
		Private: nostr.KindSet{Kinds: []nostr.Kind{4}}, RelayURLs: []string{relayURL},
		Now: func() time.Time { return time.Unix(now, 0) }, Refusals: refusal.NewRecorder(nil),
	}
}

type challengeLog []string

func (l *challengeLog) Challenge(challenge, _ string) { *l = append(*l, challenge) }

func TestMayReadRequiresMembershipAndInvolvement(t *testing.T) {
	rules := newTestRules()
	rules.Members = map[nostr.PubKey]bool{alice.PubKey(): true, carol.PubKey(): true}
	note, message := fixture.Event(bob, 1, now, ""), fixture.Event(bob, 4, now, "", []string{"p", alice.PubKey().String()})
	for key, expected := range map[*nostr.SecretKey][2]bool{alice: {true, true}, bob: {false, false}, carol: {true, false}} {
		var id Identity
		id.AddKey(key.PubKey())
		if actual := [2]bool{rules.MayRead(&id, note), rules.MayRead(&id, message)}; actual != expected {
			t.Errorf("%s may read the note and the message: %v, expected %v", key.PubKey(), actual, expected)
		}
	}
}

func TestAnAnonymousRequestForPrivateKindsIsChallengedOnce(t *testing.T) {
	var challenges challengeLog
	rules, id := newTestRules(), &Identity{Challenger: &challenges}
	for _, step := range []struct {
		filter         string
		isRefused      bool
		challengeCount int
	}{{`{}`, false, 0}, {`{"kinds":[1,4]}`, false, 1}, {`{"kinds":[4]}`, true, 1}} {
		if err := rules.CheckPrivateKinds(id, []nostr.Filter{fixture.Filter("%s", step.filter)}); (err != nil) != step.isRefused || len(challenges) != step.challengeCount {
			t.Fatalf("%s: error %v after %d challenges", step.filter, err, len(challenges))
		}
	}
	for challenge, expected := range map[string]bool{challenges[0]: true, "": false, "other": false} {
		if id.IsOwnChallenge(fixture.Sign(alice, nostr.AuthDraft(relayURL, challenge, now))) != expected {
			t.Errorf("IsOwnChallenge of %q is not %v", challenge, expected)
		}
	}
}

func TestCheckAuthRequiresThisRelayAndTheCurrentTime(t *testing.T) {
	for _, c := range []struct {
		relay      string
		createdAt  int64
		isAccepted bool
	}{{relayURL + "/", now, true}, {"wss://other.example.org", now, false}, {relayURL, now - 601, false}, {relayURL, now + 601, false}} {
		if err := newTestRules().CheckAuth(new(Identity), fixture.Sign(alice, nostr.AuthDraft(c.relay, "x", c.createdAt))); (err == nil) != c.isAccepted {
			t.Errorf("%+v: error %v", c, err)
		}
	}
}
