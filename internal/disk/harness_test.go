package disk

import (
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/perch/perch/test/fixture"
)

// skipSync stands in for fsync in tests that open a directory hundreds of times.
func skipSync(*os.File) error { return nil }

func mustOpen(t *testing.T, cfg Config) *DB {
	t.Helper()
	return mustOpenWith(t, cfg, (*os.File).Sync)
}

func mustOpenWith(t *testing.T, cfg Config, fsync func(*os.File) error) *DB {
	t.Helper()
	db, err := open(cfg, fsync)
	fixture.Check(t, err)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

func record(seq uint64) Record {
	return Record{Seq: seq, FirstSeen: 1_800_000_000 + int64(seq), JSON: fmt.Sprintf(`{"content":"note %d"}`, seq)}
}

func padRecord(r Record, size int) Record {
	r.JSON += strings.Repeat(" ", size-len(r.JSON))
	return r
}

func records(first, last uint64) (all []Record) {
	for seq := first; seq <= last; seq++ {
		all = append(all, record(seq))
	}
	return all
}

func expectRecords(t fixture.Failer, db *DB, expected []Record) {
	t.Helper()
	if actual := slices.Collect(db.Records()); !slices.Equal(actual, expected) {
		t.Fatalf("the directory holds %d records, expected %d:\n got %.500s\nwant %.500s", len(actual), len(expected), fmt.Sprint(actual), fmt.Sprint(expected))
	}
}

// sampleDB is a closed directory whose log holds the records in order.
type sampleDB struct {
	dir, id   string
	meta, log []byte
	records   []Record
	ends      []int // where each record ends in the log
}

func newSampleDB(t *testing.T, role Role, all []Record) sampleDB {
	t.Helper()
	s := sampleDB{dir: t.TempDir(), records: all}
	db := mustOpen(t, Config{Dir: s.dir, Role: role})
	for _, r := range all {
		fixture.Check(t, db.Write([]Record{r}, nil))
		s.ends = append(s.ends, int(db.FileSize()))
	}
	s.id = db.ID()
	fixture.Check(t, db.Close())
	s.meta, s.log = readFile(t, s.dir, metaName), readFile(t, s.dir, logName)
	return s
}

// restore puts the directory back as it was, but for its log.
func (s sampleDB) restore(t *testing.T, log []byte) {
	t.Helper()
	fixture.Check(t, os.RemoveAll(s.dir))
	fixture.Check(t, os.Mkdir(s.dir, directoryMode))
	writeFile(t, s.dir, metaName, s.meta)
	writeFile(t, s.dir, logName, log)
}

// getIntactRecords returns the records whose bytes are all still in place in log.
func (s sampleDB) getIntactRecords(log []byte) (intact []Record) {
	start := 0
	for i, end := range s.ends {
		if end <= len(log) && bytes.Equal(log[start:end], s.log[start:end]) {
			intact = append(intact, s.records[i])
		}
		start = end
	}
	return intact
}

func readFile(t *testing.T, path ...string) []byte {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	fixture.Check(t, err)
	return content
}

func writeFile(t *testing.T, dir, name string, content []byte) {
	t.Helper()
	fixture.Check(t, os.WriteFile(filepath.Join(dir, name), content, fileMode))
}

func globFiles(t *testing.T, dir, pattern string) []string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(dir, pattern))
	fixture.Check(t, err)
	return paths
}

func captureLog() (*slog.Logger, *bytes.Buffer) {
	text := new(bytes.Buffer)
	return slog.New(slog.NewTextHandler(text, nil)), text
}

func expectText(t *testing.T, actual string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(actual, part) {
			t.Fatalf("%q does not say %q", actual, part)
		}
	}
}

func getRoundCount(quick, soak int) int {
	if os.Getenv("PERCH_SOAK") != "" {
		return soak
	}
	return quick
}
