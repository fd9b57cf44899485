package disk

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func expectRefusal(t *testing.T, cfg Config, expected error, hint string) {
	t.Helper()
	db, err := Open(cfg)
	if err == nil {
		fixture.Check(t, db.Close())
	}
	if !errors.Is(err, expected) {
		t.Fatalf("Open gave %v, expected %v", err, expected)
	}
	expectText(t, err.Error(), cfg.Dir, hint)
}

func TestANewDirectoryIsAPrivateArchiveAndOpensQuietly(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "deep", "data")
	log, logged := captureLog()
	db := mustOpen(t, Config{Dir: dir, Log: log, Identity: "wss://relay.example/?token=secret"})
	fixture.Check(t, errors.Join(db.Write(records(1, 2), nil), db.Compact(t.Context()), db.Close()))
	if role := mustOpen(t, Config{Dir: dir, Log: log}).Role(); role != RoleArchive || logged.Len() > 0 {
		t.Fatalf("role %q, log %q", role, logged)
	}
	for _, path := range append(globFiles(t, dir, "*"), dir) {
		info, err := os.Stat(path)
		fixture.Check(t, err)
		if info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %v", path, info.Mode())
		}
	}
	if bytes.Contains(readFile(t, dir, metaName), []byte("secret")) {
		t.Error("the identity is stored in the clear")
	}
}

func TestADirectoryIsNeverOpenedInTheOtherRole(t *testing.T) {
	for role, other := range map[Role]Role{RoleArchive: RoleCache, RoleCache: RoleArchive} {
		s := newSampleDB(t, role, records(1, 3))
		expectRefusal(t, Config{Dir: s.dir, Role: other}, errWrongRole, "--archive")
		expectRefusal(t, Config{Dir: s.dir, Role: other, ReadOnly: true}, errWrongRole, "--archive")
		db := mustOpen(t, Config{Dir: s.dir, Identity: "ignored without a role"})
		expectRecords(t, db, s.records)
		if db.Role() != role || db.ID() != s.id {
			t.Errorf("the %s came back as %s %s", role, db.Role(), db.ID())
		}
	}
}

func TestACacheWhoseIdentityChangedStartsEmptyButAnArchiveDoesNot(t *testing.T) {
	cache := newSampleDB(t, RoleCache, records(1, 3))
	log, logged := captureLog()
	cfg := Config{Dir: cache.dir, Role: RoleCache, Identity: "other", Log: log}
	db := mustOpen(t, cfg)
	expectRecords(t, db, nil)
	expectText(t, logged.String(), "starts empty")
	if db.ID() == cache.id {
		t.Error("the ID is the same")
	}
	fixture.Check(t, errors.Join(db.Write(records(1, 1), nil), db.Close()))
	expectRecords(t, mustOpen(t, cfg), records(1, 1))

	archive := newSampleDB(t, RoleArchive, records(1, 3))
	expectRecords(t, mustOpen(t, Config{Dir: archive.dir, Role: RoleArchive, Identity: "other"}), archive.records)
}

func TestResetEmptiesACacheButNeverAnArchive(t *testing.T) {
	cache := newSampleDB(t, RoleCache, records(1, 3))
	db := mustOpen(t, Config{Dir: cache.dir})
	fixture.Check(t, errors.Join(db.SetState("k", "v"), db.Reset("other"), db.Write(records(7, 7), nil), db.Close()))
	again := mustOpen(t, Config{Dir: cache.dir, Role: RoleCache, Identity: "other"})
	expectRecords(t, again, records(7, 7))
	if _, found := again.State("k"); found || again.ID() == cache.id || again.ID() != db.ID() {
		t.Errorf("state kept: %t; IDs %s, %s, %s", found, cache.id, db.ID(), again.ID())
	}

	archive := mustOpen(t, Config{Dir: newSampleDB(t, RoleArchive, records(1, 3)).dir})
	if err := archive.Reset("other"); !errors.Is(err, errWrongRole) {
		t.Errorf("Reset gave %v", err)
	}
	expectRecords(t, archive, records(1, 3))
}

func TestANewerFormatIsRefusedAndLeftAlone(t *testing.T) {
	s := newSampleDB(t, RoleCache, records(1, 3))
	writeFile(t, s.dir, metaName, []byte(`{"role":{"new":"shape"},"format":2}`))
	for _, cfg := range []Config{{Dir: s.dir}, {Dir: s.dir, Role: RoleCache}, {Dir: s.dir, ReadOnly: true}} {
		expectRefusal(t, cfg, errNewerFormat, "format 2")
	}
	if !bytes.Equal(readFile(t, s.dir, logName), s.log) {
		t.Error("the log changed")
	}
}

func TestADirectoryOfOtherFilesIsRefusedAndLeftAlone(t *testing.T) {
	for _, name := range []string{"thesis.txt", metaName, logName} {
		dir := t.TempDir()
		writeFile(t, dir, name, []byte("mine"))
		for _, role := range []Role{RoleArchive, RoleCache} {
			expectRefusal(t, Config{Dir: dir, Role: role}, errForeign, name)
		}
		files := slices.DeleteFunc(globFiles(t, dir, "*"), func(path string) bool { return filepath.Base(path) == lockName })
		if len(files) != 1 || string(readFile(t, dir, name)) != "mine" {
			t.Errorf("the directory now holds %q", files)
		}
	}
}

func TestAFreshVolumeCountsAsEmpty(t *testing.T) {
	dir := t.TempDir()
	fixture.Check(t, os.Mkdir(filepath.Join(dir, "lost+found"), directoryMode))
	writeFile(t, dir, ".gitkeep", nil)
	expectRecords(t, mustOpen(t, Config{Dir: dir, Role: RoleCache}), nil)
}

func TestALogWithoutMetadataOpensOnlyAsAnArchive(t *testing.T) {
	s := newSampleDB(t, RoleArchive, records(1, 3))
	for name, metaText := range map[string][]byte{
		"missing":      nil,
		"empty":        {},
		"cut":          s.meta[:20],
		"changed role": bytes.Replace(s.meta, []byte(RoleArchive), []byte(RoleCache), 1),
	} {
		t.Run(name, func(t *testing.T) {
			s.restore(t, s.log)
			writeFile(t, s.dir, metaName, metaText)
			if metaText == nil {
				fixture.Check(t, os.Remove(filepath.Join(s.dir, metaName)))
			}
			expectRefusal(t, Config{Dir: s.dir, Role: RoleCache}, errWrongRole, "only copy")
			expectRecords(t, mustOpen(t, Config{Dir: s.dir, ReadOnly: true}), s.records)

			log, logged := captureLog()
			db := mustOpen(t, Config{Dir: s.dir, Log: log})
			expectRecords(t, db, s.records)
			expectText(t, logged.String(), "level=ERROR", "taken for an archive")
			fixture.Check(t, db.Close())
			expectRefusal(t, Config{Dir: s.dir, Role: RoleCache}, errWrongRole, "belongs to an archive")
		})
	}
}

func TestAMissingLogStopsAnArchiveAndEmptiesACache(t *testing.T) {
	archive, cache := newSampleDB(t, RoleArchive, records(1, 3)), newSampleDB(t, RoleCache, records(1, 3))
	fixture.Check(t, errors.Join(os.Remove(filepath.Join(archive.dir, logName)), os.Remove(filepath.Join(cache.dir, logName))))
	expectRefusal(t, Config{Dir: archive.dir}, fs.ErrNotExist, "restore "+logName)
	log, logged := captureLog()
	if mustOpen(t, Config{Dir: cache.dir, Log: log}).ID() == cache.id {
		t.Error("the ID is the same")
	}
	expectText(t, logged.String(), "starts empty")
}

func TestASnapshotOfNothingIsAnErrorAndCreatesNothing(t *testing.T) {
	root := t.TempDir()
	expectRefusal(t, Config{Dir: filepath.Join(root, "typo"), ReadOnly: true}, fs.ErrNotExist, "no events")
	if files := globFiles(t, root, "*"); len(files) > 0 {
		t.Errorf("it made %q", files)
	}
}

// The directory in testdata was written by the first release, and is never written
// again. It has a compaction's mark, a deleted event and deleted state.
func TestADirectoryOfFormat1Opens(t *testing.T) {
	dir := t.TempDir()
	fixture.Check(t, os.CopyFS(dir, os.DirFS("testdata/format1")))
	log, logged := captureLog()
	db := mustOpen(t, Config{Dir: dir, Role: RoleArchive, Log: log})

	author := fixture.Key(1)
	expected := map[uint64]*nostr.Event{
		1:   fixture.Event(author, 0, 1_790_000_001, `{"name":"perch"}`),
		300: fixture.Event(author, 1, 1_790_000_300, "two\r\nlines, 100% 🐦", []string{"t", "birds"}),
	}
	for r := range db.Records() {
		actual, err := nostr.ParseEvent([]byte(r.JSON))
		fixture.Check(t, err)
		if e := expected[r.Seq]; e == nil || actual.ID != e.ID || r.FirstSeen != 1_800_000_000+int64(r.Seq) {
			t.Errorf("unexpected record %v", r)
		}
		delete(expected, r.Seq)
	}
	value, _ := db.State("line\nfeed")
	if len(expected) > 0 || db.LastSeq() != 70_000 || value != "50%\n\x00" || len(db.StateKeys("")) != 1 || logged.Len() > 0 {
		t.Errorf("missing %v, last seq %d, state %q in %q, log %q", expected, db.LastSeq(), value, db.StateKeys(""), logged)
	}
}

func TestACacheThatWouldNotFitInMemoryStartsEmptyButAnArchiveDoesNot(t *testing.T) {
	all := records(1, 20)
	size := int64(len(all[19].JSON) + recordOverhead)
	log, logged := captureLog()
	expectRecords(t, mustOpen(t, Config{Dir: newSampleDB(t, RoleCache, all).dir, LoadLimit: 10 * size, Log: log}), nil)
	expectText(t, logged.String(), "starts empty", "more than fits in memory")
	expectRecords(t, mustOpen(t, Config{Dir: newSampleDB(t, RoleArchive, all).dir, LoadLimit: 10 * size}), all)

	// What has been evicted takes no memory, though it is still in the log.
	cfg := Config{Dir: t.TempDir(), Role: RoleCache, LoadLimit: 10 * size}
	db := mustOpen(t, cfg)
	for i := range all {
		fixture.Check(t, db.Write(all[i:i+1], all[max(i-1, 0):i]))
	}
	fixture.Check(t, db.Close())
	expectRecords(t, mustOpen(t, cfg), all[19:])
}
