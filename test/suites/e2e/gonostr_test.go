package e2e

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/workload"
)

// goNostr is the path of clients/gonostr, built.
type goNostr string

// newClientCommand runs a client program. clients/gonostr has the test's build flags,
// so that it reuses compiled packages; go-nostr's own data races must not fail it.
func newClientCommand(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(os.Environ(), "GORACE=exitcode=0 atexit_sleep_ms=0")
	return cmd
}

func (g goNostr) run(t *testing.T, command, url, input string) (events []*nostr.Event) {
	t.Helper()
	var stderr strings.Builder
	cmd := newClientCommand(t.Context(), string(g), command, url)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("go-nostr: %v\n%s", err, &stderr)
	}
	for line := range strings.Lines(string(output)) {
		e, err := nostr.ParseEvent([]byte(line))
		fixture.Check(t, err)
		events = append(events, e)
	}
	return events
}

func buildGoNostr(t *testing.T) goNostr {
	t.Helper()
	g := goNostr(filepath.Join(t.TempDir(), "gonostr"))
	fixture.Check(t, harness.Build("test/suites/e2e/clients/gonostr", string(g)))
	return g
}

func TestGoNostr(t *testing.T) {
	t.Parallel()
	g := buildGoNostr(t)
	t.Run("reads real events through an edge, and asking again costs the archive nothing", func(t *testing.T) {
		g.readThroughAnEdge(t, fixture.RealFiles(t), 1000)
	})
	t.Run("reads generated events likewise", func(t *testing.T) {
		events := workload.Generate(workload.Config{Seed: 1, Events: 300, Newest: baseTime})
		g.readThroughAnEdge(t, []string{writeTempFile(t, fixture.Lines(events))}, 250)
	})
	t.Run("syncs both ways with a standalone node", func(t *testing.T) {
		archive := harness.StartProcess(t)
		g.syncBothWays(t, archive, archive)
	})
	t.Run("syncs both ways with an edge", func(t *testing.T) {
		archive := harness.StartProcess(t)
		g.syncBothWays(t, archive, startEdge(t, archive.URL))
	})
}

func (g goNostr) readThroughAnEdge(t *testing.T, files []string, atLeast int) {
	archive := harness.NewProcess(t)
	harness.RunCommand(t, "", append([]string{"import", "--data", archive.DataDir}, files...)...)
	public := slices.DeleteFunc(harness.ExportEvents(t, archive.DataDir), func(e *nostr.Event) bool { return e.Kind == 4 || e.Kind == nostr.KindGiftWrap })
	if len(public) < atLeast {
		t.Fatalf("only %d events were imported", len(public))
	}
	edge := startEdge(t, archive.Start().URL)

	var authors []nostr.PubKey
	for _, e := range public {
		if !slices.Contains(authors, e.PubKey) {
			authors = append(authors, e.PubKey)
		}
	}
	var filters string
	for some := range slices.Chunk(authors, 100) {
		f := nostr.All()
		f.Authors, f.Limit = some, 5000
		filters += string(f.AppendJSON(nil)) + "\n"
	}

	expectEvents(t, "cold", g.run(t, "query", edge.URL, filters), public...)
	load, served := countArchiveRequests(archive, edge), archive.GetMetric("perch_served_events_total")
	if served < float64(len(public)) {
		t.Errorf("the archive counts %v events served, of %d", served, len(public))
	}
	expectEvents(t, "warm", g.run(t, "query", edge.URL, filters), public...)
	byID := nostr.ByIDs(fixture.IDs(public)...)
	expectComplete(t, "by id", edge.Dial().Query(byID), public...)
	if more := countArchiveRequests(archive, edge) - load; more != 0 || archive.GetMetric("perch_served_events_total") != served {
		t.Errorf("asking again cost the archive %v requests", more)
	}
}

func (g goNostr) syncBothWays(t *testing.T, archive, front *harness.Process) {
	author := fixture.Key(1)
	var all, theirs, ours []*nostr.Event
	for i := range 120 {
		e := fixture.Event(author, 1, baseTime+int64(i/3), strings.Repeat("x", i))
		if all = append(all, e); i%5 != 0 {
			theirs = append(theirs, e)
		}
		if i%5 != 1 {
			ours = append(ours, e)
		}
	}
	archive.Dial().MustPublish(ours...)
	expectEvents(t, "go-nostr's store", g.run(t, "sync", front.URL, fixture.Lines(theirs)), all...)
	expectComplete(t, "the archive", archive.Dial().Query(newAuthorFilter(author)), all...)
	expectEvents(t, "from nothing", g.run(t, "sync", front.URL, ""), all...)
}
