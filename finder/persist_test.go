package finder

import (
	"errors"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/disk"
	"github.com/perch/perch/test/fixture"
)

func TestARestartResumesAtTheCursor(t *testing.T) {
	r := newTestFinder(t, t.TempDir())
	r.storeNote(1, "wss://a.org")
	r.storeNote(2, "wss://a.org")
	before := r.runCycle()
	r.restart()
	if got := r.Candidates(); !reflect.DeepEqual(got, before) {
		t.Fatalf("%+v came back as %+v", before, got)
	}
	r.storeNote(2, "wss://a.org", "wss://b.org")
	r.expectCandidates("wss://a.org 2", "wss://b.org 1")
	r.expectCount("mined", r.metrics.mined, 1)
	r.expectCount("found", r.metrics.found, 1)
}

func TestACycleWritesOnlyWhatChanged(t *testing.T) {
	r := newTestFinder(t, t.TempDir())
	r.storeNote(1, newURLs("r", 40)...)
	r.runCycle()
	r.restart() // the store has now written its event
	size := r.store.Stats().FileBytes
	r.advanceClock(time.Minute)
	r.runCycle()
	r.expectCount("mined", r.metrics.mined, 0)
	if grown := r.store.Stats().FileBytes - size; grown != 0 {
		t.Fatalf("an idle cycle wrote %d bytes", grown)
	}

	r.storeNote(1, newURLs("r", 40)...)
	r.storeNote(2, "wss://r7.example.org")
	r.mine(t.Context(), r.listArchives())
	if len(r.list.dirtyURLs) != 1 {
		t.Fatalf("%d records to write or delete, expected 1", len(r.list.dirtyURLs))
	}
}

func TestACrashThatKeepsAnySubsetOfTheRecordsChangesNoCount(t *testing.T) {
	urls := newURLs("r", 4)
	rapid.Check(t, func(rt *rapid.T) {
		r := newTestFinder(t, "")
		history := []map[string]string{{}}
		for range rapid.IntRange(1, 4).Draw(rt, "cycles") {
			for range rapid.IntRange(1, 3).Draw(rt, "events") {
				r.advanceClock(time.Hour)
				r.storeNote(rapid.IntRange(0, 3).Draw(rt, "author"), rapid.SampledFrom(urls).Draw(rt, "url"))
			}
			r.runCycle()
			history = append(history, r.readState())
		}
		expected := r.Candidates()
		for _, key := range slices.Sorted(maps.Keys(r.readState())) {
			if value, found := rapid.SampledFrom(history).Draw(rt, key)[key]; found {
				fixture.Check(r.tb, r.store.SetState(key, value))
			} else {
				fixture.Check(r.tb, r.store.DeleteState(key))
			}
		}
		r.restart()
		if got := r.runCycle(); !reflect.DeepEqual(got, expected) {
			rt.Fatalf("got %+v, expected %+v", got, expected)
		}
	})
}

func TestACursorPastEventsThatACrashLostSkipsNothing(t *testing.T) {
	r := newTestFinder(t, "")
	r.storeNote(1, "wss://lost.org")
	r.storeNote(2, "wss://lost.org")
	r.runCycle()

	// The same data directory after a crash: the state was written, and the events were not.
	after := newTestFinder(t, "")
	for key, value := range r.readState() {
		fixture.Check(r.tb, after.store.SetState(key, strings.ReplaceAll(value, r.store.ID(), after.store.ID())))
	}
	for key := range 3 {
		after.storeNote(key, "wss://new.org")
	}
	after.restart()
	after.expectCandidates("wss://new.org 3", "wss://lost.org 2")
}

func TestAnUnreadableRecordIsRebuilt(t *testing.T) {
	r := newTestFinder(t, "")
	r.storeNote(1, "wss://a.org")
	r.runCycle()
	fixture.Check(r.tb, r.store.SetState(candidatePrefix+"wss://a.org", `{"authors":"?"}`))
	r.restart()
	r.expectCandidates("wss://a.org 1")
}

func TestTheListOutlivesACacheThatIsEmptied(t *testing.T) {
	r := newTestFinder(t, t.TempDir())
	r.storeNote(1, "wss://a.org", "wss://b.org")
	r.runCycle()
	fixture.Check(r.tb, r.store.Reset("", 3, nil))
	r.storeNote(1, "wss://b.org")
	r.storeNote(2, "wss://b.org")
	r.expectCandidates("wss://b.org 2", "wss://a.org 1")
	r.restart()
	r.expectCandidates("wss://b.org 2", "wss://a.org 1")
	r.expectCount("mined", r.metrics.mined, 0)
}

func TestTheCursorOfARemovedArchiveIsDeleted(t *testing.T) {
	r := newTestFinder(t, "")
	r.archives = []Archive{{"stays", 1}, {"goes", 2}}
	r.putEvents(3, r.newEvent(1, 1, "wss://a.org"))
	for _, expected := range []bool{true, false} {
		r.runCycle()
		if saved := r.readState()[progressKey]; strings.Contains(saved, "goes") != expected || !strings.Contains(saved, "stays") {
			t.Fatalf("with %v, the progress is %s", r.archives, saved)
		}
		r.archives = r.archives[:1]
	}
}

func TestAFinderWithoutArchivesUsesThoseOfTheLastSavedCycle(t *testing.T) {
	for _, isSaveComplete := range []bool{true, false} {
		r := newTestFinder(t, "")
		r.archives = []Archive{{"one", 1}, {"two", 2}}
		r.runCycle() // the store is empty, so no cursor advances
		if !isSaveComplete {
			fixture.Check(t, r.store.SetState(candidatePrefix+"wss://b.org", `{}`))
		}
		r.storeNote(1, "wss://a.org")
		r.restart()
		r.opts.Archives = nil
		if sources := r.runCycle()[0].Sources; !slices.Equal(sources, []string{"one", "two"}) {
			t.Errorf("isSaveComplete=%v: sources are %q", isSaveComplete, sources)
		}
	}
}

func TestASaveThatFailsIsReportedAndRepeated(t *testing.T) {
	r := newTestFinder(t, "")
	closed, err := cache.Open(cache.Config{})
	fixture.Check(r.tb, err)
	fixture.Check(r.tb, closed.Close())
	r.storeNote(1, "wss://a.org")
	r.persister.store, r.persister.Store = closed, closed.ID()
	if err := r.Cycle(t.Context()); !errors.Is(err, disk.ErrClosed) {
		t.Fatalf("got %v", err)
	}
	r.persister.store, r.persister.Store = r.store, r.store.ID()
	r.runCycle()
	r.restart()
	r.expectCandidates("wss://a.org 1")
	r.expectCount("mined", r.metrics.mined, 0)
}
