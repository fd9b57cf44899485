package disk

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"pgregory.net/rapid"

	"github.com/perch/perch/test/fixture"
)

func TestADirectoryAgreesWithAModelAcrossCompactionsAndRestarts(t *testing.T) {
	root := t.TempDir()
	seqs := rapid.OneOf(rapid.Uint64Range(0, 8), rapid.Uint64Range(254, 258), rapid.Just(uint64(math.MaxUint64)))
	batches := rapid.SliceOfNDistinct(rapid.Custom(func(t *rapid.T) Record {
		return Record{seqs.Draw(t, "seq"), rapid.Int64().Draw(t, "seen"), rapid.StringMatching(`[^\n]{1,20}`).Draw(t, "json")}
	}), 0, 4, func(r Record) uint64 { return r.Seq })
	texts := rapid.Custom(func(t *rapid.T) string {
		scanner := rapid.SampledFrom([]string{"a", "%", "0A", "25", "\n", "\x00", "\xff", setHeader})
		return strings.Join(rapid.SliceOfN(scanner, 0, 3).Draw(t, "pieces"), "")
	})

	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(root, "")
		fixture.Check(t, err)
		db, err := open(Config{Dir: dir}, skipSync)
		fixture.Check(t, err)
		defer func() { fixture.Check(t, db.Close()) }()
		id, lastSeq, events, state := db.ID(), uint64(0), map[uint64]Record{}, map[string]string{}
		checkAgainstModel := func(t *rapid.T, db *DB) {
			expectRecords(t, db, slices.SortedFunc(maps.Values(events), func(a, b Record) int { return cmp.Compare(a.Seq, b.Seq) }))
			if db.ID() != id || db.LastSeq() != lastSeq {
				t.Fatalf("ID %s and last seq %d, expected %s and %d", db.ID(), db.LastSeq(), id, lastSeq)
			}
			prefix := texts.Draw(t, "prefix")
			expected := slices.DeleteFunc(slices.Sorted(maps.Keys(state)), func(k string) bool { return !strings.HasPrefix(k, prefix) })
			if actual := db.StateKeys(prefix); !slices.Equal(actual, expected) {
				t.Fatalf("keys %q, expected %q", actual, expected)
			}
			for _, key := range append(expected, prefix) {
				value, stored := state[key]
				if actual, found := db.State(key); actual != value || found != stored {
					t.Fatalf("state %q is %q (%t), expected %q (%t)", key, actual, found, value, stored)
				}
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"write": func(t *rapid.T) {
				put, remove := batches.Draw(t, "put"), batches.Draw(t, "remove")
				fixture.Check(t, db.Write(put, remove))
				for _, r := range put {
					events[r.Seq], lastSeq = r, max(lastSeq, r.Seq)
				}
				for _, r := range remove {
					delete(events, r.Seq)
				}
			},
			"set state": func(t *rapid.T) {
				key, value := texts.Draw(t, "key"), texts.Draw(t, "value")
				fixture.Check(t, db.SetState(key, value))
				state[key] = value
			},
			"delete state": func(t *rapid.T) {
				key := texts.Draw(t, "key")
				fixture.Check(t, db.DeleteState(key))
				delete(state, key)
			},
			"compact": func(t *rapid.T) {
				fixture.Check(t, db.Compact(context.Background()))
				if db.FileSize() != db.table.liveBytes {
					t.Fatalf("the file has %d bytes, of which %d count as live", db.FileSize(), db.table.liveBytes)
				}
			},
			"restart": func(t *rapid.T) {
				fixture.Check(t, db.Close())
				db, err = open(Config{Dir: dir}, skipSync)
				fixture.Check(t, err)
			},
			"snapshot": func(t *rapid.T) {
				snapshot, err := Open(Config{Dir: dir, ReadOnly: true})
				fixture.Check(t, err)
				checkAgainstModel(t, snapshot)
				fixture.Check(t, snapshot.Close())
			},
			"": func(t *rapid.T) { checkAgainstModel(t, db) },
		})
	})
}

func TestJSONIsSharedAndNeverCopied(t *testing.T) {
	db, r := mustOpen(t, Config{Dir: t.TempDir()}), record(1)
	fixture.Check(t, db.Write([]Record{r}, nil))
	fixture.Check(t, db.Compact(t.Context()))
	if stored := slices.Collect(db.Records())[0]; unsafe.StringData(stored.JSON) != unsafe.StringData(r.JSON) {
		t.Fatal("the directory holds a copy")
	}
}

func TestARecordLargerThanTheScanBufferIsLoaded(t *testing.T) {
	s := newSampleDB(t, RoleArchive, []Record{record(1), padRecord(record(2), 5*scanBuffer), record(3)})
	expectRecords(t, mustOpen(t, Config{Dir: s.dir}), s.records)
}

func TestALoopOverRecordsMayWrite(t *testing.T) {
	db := mustOpen(t, Config{})
	fixture.Check(t, db.Write(records(1, 2*chunkEntries), nil))
	for r := range db.Records() {
		fixture.Check(t, db.Write(nil, []Record{r}))
	}
	expectRecords(t, db, nil)
}

func TestARecordThatCouldHideACommandIsRefusedWithItsWholeCommit(t *testing.T) {
	db := mustOpen(t, Config{})
	for _, json := range []string{"", "{\n}"} {
		if err := db.Write([]Record{record(1), {Seq: 2, JSON: json}}, nil); err == nil {
			t.Fatalf("%q was stored", json)
		}
	}
	expectRecords(t, db, nil)
}

func TestADirectoryInMemoryWorksWithoutFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	db := mustOpen(t, Config{Role: RoleCache})
	fixture.Check(t, errors.Join(db.Write(records(1, 3), nil), db.Sync(), db.Compact(t.Context())))
	expectRecords(t, db, records(1, 3))
	fixture.Check(t, db.Reset("other"))
	expectRecords(t, db, nil)
	if files := globFiles(t, ".", "*"); len(files) > 0 || db.FileSize() != 0 {
		t.Fatalf("it made %q", files)
	}
}

func TestAClosedDirectoryAndASnapshotRefuseChanges(t *testing.T) {
	dir := t.TempDir()
	closed := mustOpen(t, Config{Dir: dir, Role: RoleCache})
	fixture.Check(t, closed.Close())
	for expected, db := range map[error]*DB{ErrClosed: closed, errReadOnly: mustOpen(t, Config{Dir: dir, ReadOnly: true})} {
		for i, err := range []error{db.Write(records(1, 1), nil), db.SetState("k", "v"), db.DeleteState("k"), db.Reset(""), db.Compact(t.Context())} {
			if !errors.Is(err, expected) {
				t.Errorf("change %d gave %v, expected %v", i, err, expected)
			}
		}
	}
	if err := closed.Sync(); !errors.Is(err, ErrClosed) {
		t.Errorf("Sync after Close gave %v", err)
	}
}

func createBenchmarkDB(b *testing.B) string {
	dir := b.TempDir()
	db, err := Open(Config{Dir: dir})
	fixture.Check(b, err)
	for first := uint64(1); first < 100_000; first += 500 {
		batch := records(first, first+499)
		for i, r := range batch {
			batch[i] = padRecord(r, 830)
		}
		fixture.Check(b, db.Write(batch, nil))
	}
	fixture.Check(b, db.Close())
	b.ReportAllocs()
	return dir
}

func BenchmarkOpen100000Events(b *testing.B) {
	dir := createBenchmarkDB(b)
	for b.Loop() {
		db, err := Open(Config{Dir: dir})
		fixture.Check(b, err)
		for r := range db.Records() {
			_ = r
		}
		fixture.Check(b, db.Close())
	}
}

func BenchmarkCompact100000Events(b *testing.B) {
	db, err := Open(Config{Dir: createBenchmarkDB(b)})
	fixture.Check(b, err)
	for b.Loop() {
		fixture.Check(b, db.Compact(b.Context()))
	}
	fixture.Check(b, db.Close())
}
