package e2e

import (
	"encoding/hex"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/testclient"
)

// baseTime is the time around which the tests' events are dated.
const baseTime = 1_700_000_000

// startEdge starts an edge that makes no request of its own accord, so that requests can be counted.
// Unless the flags say otherwise, it waits for its archive nearly as long as the test waits for it.
func startEdge(tb testing.TB, archiveURL string, flags ...string) *harness.Process {
	tb.Helper()
	return harness.StartProcess(tb, append([]string{"--archive", archiveURL, "--feed-check", "1h", "--archive-timeout", "25s"}, flags...)...)
}

// startArchiveAndEdge starts an archive, and an edge for which it accepts AUTH.
func startArchiveAndEdge(tb testing.TB, archiveFlags []string, edgeFlags ...string) (archive, edge *harness.Process) {
	tb.Helper()
	config := writeTempFile(tb, "log-level: info\n")
	archive = harness.StartProcess(tb, append([]string{"--config", config}, archiveFlags...)...)
	edge = startEdge(tb, archive.URL, edgeFlags...)
	fixture.Check(tb, os.WriteFile(config, []byte("accept-auth-for: ["+edge.URL+"]\n"), 0o600))
	archive.Reload()
	return archive, edge
}

func writeTempFile(tb testing.TB, text string) string {
	path := filepath.Join(tb.TempDir(), "file")
	fixture.Check(tb, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func formatMemberList(keys ...*nostr.SecretKey) (list string) {
	for _, key := range keys {
		list += key.PubKey().String() + "\n"
	}
	return list
}

// formatSecretKey spells the secret of fixture.Key(n).
func formatSecretKey(n int) string {
	scalar := fixture.Scalar(n)
	return hex.EncodeToString(scalar[:])
}

func newAuthorFilter(author *nostr.SecretKey) nostr.Filter {
	return fixture.Filter(`{"authors":["%s"],"limit":5000}`, author.PubKey())
}

// equalEvents compares the events' bytes, in any order.
func equalEvents(a, b []*nostr.Event) bool {
	sorted := func(events []*nostr.Event) []*nostr.Event {
		return slices.SortedFunc(slices.Values(events), nostr.NewestFirst)
	}
	return slices.EqualFunc(sorted(a), sorted(b), func(a, b *nostr.Event) bool { return a.JSON == b.JSON })
}

func expectEvents(tb testing.TB, description string, actual []*nostr.Event, expected ...*nostr.Event) {
	tb.Helper()
	if equalEvents(actual, expected) {
		return
	}
	only := func(these, others []*nostr.Event) string {
		ids := fixture.IDs(others)
		return fixture.Lines(slices.DeleteFunc(slices.Clone(these), func(e *nostr.Event) bool { return slices.Contains(ids, e.ID) }))
	}
	tb.Errorf("%s: got %d events, expected %d\nmissing: %.900s\nextra: %.900s", description, len(actual), len(expected), only(expected, actual), only(actual, expected))
}

func expectComplete(tb testing.TB, description string, actual testclient.Result, expected ...*nostr.Event) {
	tb.Helper()
	if !actual.IsComplete() {
		tb.Errorf("%s: the answer is not complete: %v %s", description, actual.Hints.Words(), actual.Refusal)
	}
	expectEvents(tb, description, actual.Events, expected...)
}

// countArchiveRequests is the requests between the two so far, as either end has counted them.
func countArchiveRequests(archive, edge *harness.Process) float64 {
	return archive.GetMetric("perch_queries_total") + edge.GetMetric("perch_archive_requests_total")
}
