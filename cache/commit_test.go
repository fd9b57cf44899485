package cache

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/internal/disk"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func TestEventsOfOneCommitActOnEachOther(t *testing.T) {
	r := openTestStore(t, RoleArchive, 0)
	note, old, current := makeEvent(alice, 1, 1, ""), makeEvent(alice, 0, 1, ""), makeEvent(alice, 0, 2, "")
	deletion := makeEvent(alice, 5, 2, "", "e", note.ID.String())
	actual, err := r.Commit([]*nostr.Event{deletion, note, current, old, current, note})
	if expected := []Outcome{Stored, Deleted, Stored, Superseded, Duplicate, Deleted}; err != nil || !slices.Equal(actual, expected) {
		t.Fatalf("got %v, %v; expected %v", actual, err, expected)
	}
	r.reopen()
	r.expectContents(deletion, current)
	if n := len(slices.Collect(r.db.Records())); n != 2 || r.LastSeq() != 4 || r.ReplayableFrom() != 4 {
		t.Fatalf("%d records on file, last %d, replayable from %d", n, r.LastSeq(), r.ReplayableFrom())
	}
}

func TestAnEventIsVisibleOnlyAfterItsFsyncSucceeds(t *testing.T) {
	r := openTestStore(t, RoleArchive, 0)
	note := makeEvent(alice, 1, 1, "")
	r.setWriteHook(func(_, _ []disk.Record, sync bool) error {
		if _, isVisible := r.Get(note.ID); isVisible {
			t.Error("the event is visible before its fsync")
		}
		if sync {
			return errDisk
		}
		return nil
	})
	if _, err := r.Commit([]*nostr.Event{note}); !errors.Is(err, errDisk) {
		t.Fatalf("Commit returned %v", err)
	}
	r.expectContents()
	r.setWriteHook(nil)
	r.expectOutcome(Stored, note)
	r.reopen()
	r.expectContents(note)
}

func TestLoadingAppliesTheRulesToWhatACrashLeft(t *testing.T) {
	runInBothRoles(t, func(t *testing.T, r *testStore) {
		current := makeEvent(alice, 0, 2, "")
		deletion, vanish := makeEvent(alice, 5, 3, "", "e", current.ID.String()), makeEvent(bob, 62, 5, "", "relay", ownURL)
		for i, e := range []*nostr.Event{makeEvent(alice, 0, 1, ""), current, deletion, makeEvent(bob, 1, 1, ""), vanish, vanish} {
			fixture.Check(t, r.db.Write([]disk.Record{{Seq: uint64(i + 1), JSON: e.JSON}}, nil))
		}
		for range 2 {
			r.reopen()
			r.expectContents(deletion, vanish)
		}
	})
}

func TestAReplacedVersionIsDurablyRemovedBeforeItsSuccessor(t *testing.T) {
	r := openTestStore(t, RoleArchive, 0)
	r.expectOutcome(Stored, makeEvent(alice, 0, 1, ""))
	var steps []string
	r.setWriteHook(func(put, remove []disk.Record, _ bool) error {
		step := "sync"
		if len(put) > 0 {
			step = "put"
		}
		for _, record := range remove {
			step = "remove " + strconv.FormatUint(record.Seq, 10)
		}
		steps = append(steps, step)
		return nil
	})
	current := makeEvent(alice, 0, 2, "")
	_, err := r.Commit([]*nostr.Event{current, makeEvent(alice, 5, 3, "", "e", current.ID.String())})
	fixture.Check(t, errors.Join(err, r.Close()))
	if expected := []string{"put", "sync", "remove 1", "sync", "remove 2"}; !slices.Equal(steps, expected) {
		t.Fatalf("got %q, expected %q", steps, expected)
	}
}

func TestAFullArchiveAcceptsOnlyEventsThatFreeMemory(t *testing.T) {
	r := openTestStore(t, RoleArchive, 20_000)
	big := makeEvent(alice, 1, 1, strings.Repeat("x", 8000))
	r.expectOutcome(Stored, big, makeEvent(alice, 0, 1, "long"))
	for i := 0; r.insert(makeEvent(bob, 1, 1, strconv.Itoa(i))) == Stored; i++ {
		if i > 100 {
			t.Fatal("the archive never fills")
		}
	}
	r.expectOutcome(Full, makeEvent(alice, 0, 2, "longer"), makeEvent(bob, 5, 2, "", "e", big.ID.String()))
	if evicted := r.Evict(0); len(evicted) > 0 {
		t.Fatalf("an archive evicted %d events", len(evicted))
	}
	r.expectOutcome(Stored, makeEvent(alice, 0, 2, "less"), makeEvent(alice, 5, 2, "", "e", big.ID.String()), makeEvent(bob, 1, 2, ""))
}

func TestACacheAcceptsEventsWhileItsDiskBlocksAndFails(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	writing, fail := make(chan struct{}, 2), make(chan struct{})
	r.setWriteHook(func(_, _ []disk.Record, _ bool) error {
		writing <- struct{}{}
		<-fail
		return errDisk
	})
	first, second := makeEvent(alice, 1, 1, ""), makeEvent(alice, 1, 2, "")
	r.expectOutcome(Stored, first)
	<-writing
	r.expectOutcome(Stored, second)
	close(fail)
	r.setWriteHook(nil)
	r.expectContents(first, second)
	if r.backlog.failed.Load() == 0 {
		t.Fatal("the failed write was not counted")
	}
}

func TestResetEmptiesACacheAndItsDB(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	r.cfg.Metrics = prometheus.NewPedanticRegistry()
	r.expectOutcome(Stored, makeEvent(alice, 1, 1, ""))
	r.reopen()
	r.expectOutcome(Stored, makeEvent(alice, 1, 2, ""))
	r.cfg.Identity = "other"
	fixture.Check(t, r.Reset("other", 1, nil))
	r.expectContents()
	kept := makeEvent(alice, 1, 3, "")
	r.expectOutcome(Stored, kept)
	r.reopen()
	r.expectContents(kept)
	if _, err := r.Commit([]*nostr.Event{kept}); !errors.Is(err, errNotArchive) {
		t.Fatalf("Commit on a cache returned %v", err)
	}
}

func TestACacheNeverWritesWhatIsEvictedWhileItsDiskIsSlow(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	var events []*nostr.Event
	for i := range 4 {
		events = append(events, makeEvent(alice, 1, int64(i), strings.Repeat("x", bytesPerWrite)))
	}
	r.backlog.flushMu.Lock()
	r.expectOutcome(Stored, events...)
	written := 0
	r.backlog.db = hookedWriter{r.db, func(put, _ []disk.Record, _ bool) error {
		written += len(put)
		r.Evict(0)
		return nil
	}}
	r.backlog.flushMu.Unlock()
	fixture.Check(t, r.backlog.flush())
	r.setWriteHook(nil)
	if left := slices.Collect(r.db.Records()); written != 1 || len(left) > 0 {
		t.Errorf("%d events were written, and the database has %d; expected the first, and none", written, len(left))
	}
}

func TestRemovalsAreRetriedAfterAFailedWrite(t *testing.T) {
	r := openTestStore(t, RoleCache, 0)
	for i := range int64(recordsPerWrite + 1) {
		r.expectOutcome(Stored, makeEvent(alice, 1, i, ""))
	}
	fixture.Check(t, r.Flush())
	r.setWriteHook(func(_, remove []disk.Record, _ bool) error {
		if slices.ContainsFunc(remove, func(record disk.Record) bool { return record.Seq > recordsPerWrite }) {
			return errDisk
		}
		return nil
	})
	r.Evict(0)
	if err := r.Flush(); !errors.Is(err, errDisk) {
		t.Fatalf("Flush returned %v, expected %v", err, errDisk)
	}
	r.setWriteHook(nil)
	r.reopen()
	r.expectContents()
}
