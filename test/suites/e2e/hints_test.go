package e2e

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

// expectElementCount authenticates, runs a query, and checks the length of every EOSE and AUTH received.
func expectElementCount(t *testing.T, client *testclient.Client, expectedCount int) {
	t.Helper()
	client.Login(fixture.Key(1)).Query(fixture.Filter(`{"kinds":[1]}`))
	checked := map[any]bool{}
	for line := range strings.Lines(client.GetTranscript()) {
		var elements []any
		fixture.Check(t, json.Unmarshal([]byte(line), &elements))
		if verb := elements[0]; verb == "EOSE" || verb == "AUTH" {
			checked[verb] = true
			if len(elements) != expectedCount {
				t.Errorf("%s: got %s, expected %d elements", client.AuthURL, line, expectedCount)
			}
		}
	}
	if len(checked) != 2 {
		t.Errorf("%s: expected an EOSE and an AUTH in:\n%s", client.AuthURL, client.GetTranscript())
	}
}

func TestEOSEAndAUTHHaveTwoElementsUnlessHintsAreRequested(t *testing.T) {
	t.Parallel()
	config := writeTempFile(t, "log-level: info\n")
	_, edge := startArchiveAndEdge(t, nil, "--config", config)
	// Each client signs its AUTH event for the URL that it dialled, including the query string.
	for query, expectedCount := range map[string]int{"": 2, "/?hints=0": 2, "?hints=1": 3, "/?client=x&hints=1": 3} {
		expectElementCount(t, testclient.DialVerbatim(t, edge.URL+query), expectedCount)
	}

	fixture.Check(t, os.WriteFile(config, []byte("eose-hints: always\n"), 0o600))
	edge.Reload()
	expectElementCount(t, testclient.DialVerbatim(t, edge.URL), 3)
}

func TestResumedFeedHasItsHintWithoutTheHintsParameter(t *testing.T) {
	t.Parallel()
	client := testclient.DialVerbatim(t, harness.StartProcess(t).URL)
	client.Send(nostr.AppendMessage(nil, nostr.VerbFeed, "first", ""))
	position := client.WaitForMessage("a position", func(m nostr.RelayMessage) bool { return m.Verb == nostr.VerbPosition })
	client.Send(nostr.AppendMessage(nil, nostr.VerbFeed, "second", position.Text))
	if answer := client.TakeResult("second"); !answer.Hints.Has(nostr.Resumed) {
		t.Errorf("got hints %v and refusal %q, expected resumed", answer.Hints.Words(), answer.Refusal)
	}
}
