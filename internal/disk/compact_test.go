package disk

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/test/fixture"
)

// onNthSync returns an fsync that first runs act, and fails if act does, on the
// call that takes the countdown to zero.
func onNthSync(countdown *atomic.Int64, act func() error) func(*os.File) error {
	return func(*os.File) error {
		if countdown.Add(-1) == 0 {
			return act()
		}
		return nil
	}
}

func ioError() error { return syscall.EIO }

func TestCompactionIsDueOnceMostOfTheLogIsGarbage(t *testing.T) {
	db := mustOpen(t, Config{Dir: t.TempDir()})
	big := []Record{padRecord(record(1), minGarbage), padRecord(record(2), minGarbage), padRecord(record(3), minGarbage)}
	fixture.Check(t, db.Write(big, nil))
	for i, expected := range []bool{false, true} {
		fixture.Check(t, db.Write(nil, big[i:i+1]))
		if db.NeedsCompaction() != expected {
			t.Fatalf("with %d of 3 records deleted, NeedsCompaction is %t", i+1, !expected)
		}
	}
	fixture.Check(t, db.Compact(t.Context()))
	if db.NeedsCompaction() || db.FileSize() > minGarbage+200 {
		t.Fatalf("the log still has %d bytes", db.FileSize())
	}
}

func TestWritesAndSnapshotsContinueDuringCompaction(t *testing.T) {
	const window = 3 * chunkEntries
	dir := t.TempDir()
	db := mustOpenWith(t, Config{Dir: dir}, skipSync)
	fixture.Check(t, db.Write(records(1, window), nil))
	ctx, stop := context.WithCancel(t.Context())
	var workers errgroup.Group
	defer func() { stop(); _ = workers.Wait() }()
	workers.Go(func() (err error) {
		for seq := uint64(window + 1); err == nil && ctx.Err() == nil && seq < 20*window; seq++ {
			err = errors.Join(db.Write(records(seq, seq), nil), db.Sync(), db.Write(nil, []Record{{Seq: seq - window}}))
		}
		return err
	})
	workers.Go(func() (err error) {
		for done := 0; err == nil && (done < 3 || ctx.Err() == nil); done++ {
			err = db.Compact(t.Context())
		}
		return err
	})
	for range getRoundCount(6, 200) {
		before := db.LastSeq()
		snapshot := mustOpen(t, Config{Dir: dir, ReadOnly: true})
		stored, last := slices.Collect(snapshot.Records()), snapshot.LastSeq()
		if last < before || len(stored) != window && len(stored) != window+1 {
			t.Fatalf("a snapshot after %d has %d records up to %d", before, len(stored), last)
		}
		expectRecords(t, snapshot, records(stored[0].Seq, last))
		fixture.Check(t, snapshot.Close())
	}
	stop()
	fixture.Check(t, workers.Wait())
	fixture.Check(t, db.Close())
	expectRecords(t, mustOpen(t, Config{Dir: dir}), records(db.LastSeq()-window+1, db.LastSeq()))
}

func TestACancelledCompactionLeavesNothingBehind(t *testing.T) {
	s := newSampleDB(t, RoleArchive, records(1, 3))
	db := mustOpen(t, Config{Dir: s.dir})
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := db.Compact(ctx); !errors.Is(err, context.Canceled) || db.dir.hasFile(rewriteName) {
		t.Fatalf("Compact gave %v and left %q", err, globFiles(t, s.dir, "*"))
	}
	expectRecords(t, db, s.records)
}

func TestACompactionDoesNotBringBackWhatResetDiscarded(t *testing.T) {
	s := newSampleDB(t, RoleCache, records(1, 3))
	var (
		countdown atomic.Int64
		db        *DB
	)
	db = mustOpenWith(t, Config{Dir: s.dir}, onNthSync(&countdown, func() error {
		return errors.Join(db.Reset("other"), db.Write(records(9, 9), nil))
	}))
	countdown.Store(1)
	fixture.Check(t, errors.Join(db.Compact(t.Context()), db.Close()))
	expectRecords(t, mustOpen(t, Config{Dir: s.dir}), records(9, 9))
}

func TestAFailedFsyncAtAnyStepOfACompactionLosesNothing(t *testing.T) {
	const directoryStep = 3
	for step := int64(1); step <= directoryStep; step++ {
		s := newSampleDB(t, RoleArchive, records(1, 3))
		var countdown atomic.Int64
		db := mustOpenWith(t, Config{Dir: s.dir}, onNthSync(&countdown, ioError))
		countdown.Store(step)
		if err := db.Compact(t.Context()); !errors.Is(err, syscall.EIO) || db.dir.hasFile(rewriteName) {
			t.Fatalf("step %d: Compact gave %v and left %q", step, err, globFiles(t, s.dir, "*"))
		}
		if err := db.Sync(); (err != nil) != (step == directoryStep) {
			t.Fatalf("step %d: Sync gave %v", step, err)
		}
		expectRecords(t, mustOpen(t, Config{Dir: s.dir, ReadOnly: true}), s.records)
		fixture.Check(t, errors.Join(db.Compact(t.Context()), db.Write(records(4, 4), nil), db.Sync(), db.Close()))
		expectRecords(t, mustOpen(t, Config{Dir: s.dir}), records(1, 4))
	}
}

func TestAfterAFailedFsyncNothingIsAcknowledgedUntilTheLogIsRewritten(t *testing.T) {
	dir := t.TempDir()
	var countdown atomic.Int64
	db := mustOpenWith(t, Config{Dir: dir}, onNthSync(&countdown, func() error {
		// As the kernel may: drop the pages, report it once, and succeed from then on.
		path := filepath.Join(dir, logName)
		return errors.Join(syscall.EIO, os.WriteFile(path, make([]byte, len(readFile(t, path))), fileMode))
	}))
	fixture.Check(t, db.Write(records(1, 3), nil))
	countdown.Store(1)
	for i, err := range []error{db.Sync(), db.Sync(), db.Write(records(4, 4), nil)} {
		if !errors.Is(err, syscall.EIO) || !db.NeedsCompaction() {
			t.Fatalf("call %d gave %v", i, err)
		}
	}
	fixture.Check(t, errors.Join(db.Write(nil, records(3, 3)), db.Compact(t.Context()), db.Sync(), db.Close()))
	expectRecords(t, mustOpen(t, Config{Dir: dir}), records(1, 2))
}

func TestAFailedFsyncMakesTheNextRunRewriteTheLog(t *testing.T) {
	s := newSampleDB(t, RoleArchive, records(1, 3))
	var countdown atomic.Int64
	db := mustOpenWith(t, Config{Dir: s.dir}, onNthSync(&countdown, ioError))
	countdown.Store(1)
	if db.Sync() == nil || db.Close() == nil {
		t.Fatal("the failure went unreported")
	}
	before, err := os.Stat(db.dir.getPath(logName))
	fixture.Check(t, err)
	db = mustOpen(t, Config{Dir: s.dir})
	after, err := os.Stat(db.dir.getPath(logName))
	fixture.Check(t, errors.Join(err, db.Sync()))
	if os.SameFile(before, after) || db.dir.hasFile(suspectName) {
		t.Fatal("the log was not rewritten")
	}
	expectRecords(t, db, s.records)
}

func TestAFailedResetNeverMixesTwoIdentities(t *testing.T) {
	s := newSampleDB(t, RoleCache, records(1, 3))
	var countdown atomic.Int64
	db := mustOpenWith(t, Config{Dir: s.dir}, onNthSync(&countdown, ioError))
	countdown.Store(1)
	for i, err := range []error{db.Reset("other"), db.Write(records(9, 9), nil), db.SetState("k", "v")} {
		if !errors.Is(err, syscall.EIO) || !db.NeedsCompaction() {
			t.Fatalf("call %d gave %v", i, err)
		}
	}
	expectRecords(t, db, nil)
	fixture.Check(t, errors.Join(db.Compact(t.Context()), db.Write(records(9, 9), nil), db.Close()))
	expectRecords(t, mustOpen(t, Config{Dir: s.dir, Role: RoleCache, Identity: "other"}), records(9, 9))
}

func TestARemovalBetweenChunksHoldsOnEitherSideOfTheCopying(t *testing.T) {
	dir := t.TempDir()
	db := mustOpen(t, Config{Dir: dir})
	const last = chunkEntries + 2
	fixture.Check(t, db.Write(records(1, last), nil))
	r, err := db.beginRewrite()
	fixture.Check(t, err)
	_, err = db.copyChunk(r, nil) // Copies from the last record down to the third.
	fixture.Check(t, errors.Join(err, db.Write(nil, records(2, 4)), db.runRewrite(t.Context(), r), db.endRewrite(r), db.Close()))
	expectRecords(t, mustOpen(t, Config{Dir: dir}), append(records(1, 1), records(5, last)...))
}
