package archiveclient_test

import (
	"testing"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func TestQueuesAndPagesAreChargedToTheNodeAndReleased(t *testing.T) {
	memory := budget.NewMonitor(budget.Config{ReadMemory: budget.ReadRuntimeMemory})
	t.Run("client", func(t *testing.T) {
		r := startArchive(t, mockrelay.Options{}, archiveclient.Config{Memory: memory})
		r.feed.expectEntries(t, "up")
		r.relay.AddSilently(newNotes(5)...)
		r.expectRelayResult(t, nostr.All())
		r.feed.stallLock.Lock()
		defer r.feed.stallLock.Unlock()
		createdAt := 100
		fixture.WaitUntil(t, "the feed's queue is charged", func() bool {
			createdAt++
			r.relay.Add(newNote(createdAt, newPadding(10_000)))
			return memory.Root().Used() >= 20_000
		})
	})
	if used := memory.Root().Used(); used != 0 {
		t.Errorf("%d bytes are reserved after Run has returned", used)
	}
}
