package disk

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/perch/perch/test/fixture"
)

// expectRecovery opens the sample with a corrupted log, checks that it holds expected
// and works from then on, and returns what was logged.
func expectRecovery(t *testing.T, s sampleDB, corrupted []byte, expected []Record) string {
	t.Helper()
	s.restore(t, corrupted)
	expectRecords(t, mustOpen(t, Config{Dir: s.dir, ReadOnly: true}), s.getIntactRecords(corrupted))
	if !bytes.Equal(readFile(t, s.dir, logName), corrupted) {
		t.Fatal("a snapshot changed the log")
	}

	log, logged := captureLog()
	db := mustOpenWith(t, Config{Dir: s.dir, Log: log}, skipSync)
	expectRecords(t, db, expected)
	logText, id := logged.String(), db.ID()
	if (id != s.id) != (logText != "") {
		t.Fatalf("the ID went from %s to %s, and the log says %q", s.id, id, logText)
	}
	fixture.Check(t, errors.Join(db.Write(records(1000, 1000), nil), db.Close()))

	db = mustOpenWith(t, Config{Dir: s.dir, Log: log}, skipSync)
	expectRecords(t, db, append(slices.Clone(expected), record(1000)))
	if logged.String() != logText || db.ID() != id {
		t.Fatalf("the repair did not last: %s", logged)
	}
	fixture.Check(t, db.Close())
	return logText
}

func expectKept(t *testing.T, dir, pattern string, expected []byte, logText string) {
	t.Helper()
	copyPath := globFiles(t, dir, pattern)
	if len(copyPath) != 1 || !bytes.Equal(readFile(t, copyPath[0]), expected) {
		t.Fatalf("%q is not one copy of %q", copyPath, expected)
	}
	expectText(t, logText, copyPath[0])
}

func TestALogCutOrZeroFilledAtAnyByteKeepsEveryWholeRecord(t *testing.T) {
	for _, role := range []Role{RoleArchive, RoleCache} {
		s := newSampleDB(t, role, records(1, 2))
		for cut := range len(s.log) + 1 {
			intactBytes := 0
			if n := len(s.getIntactRecords(s.log[:cut])); n > 0 {
				intactBytes = s.ends[n-1]
			}
			for _, zeros := range []int{0, len(s.log) - cut + cut%2*4096} {
				corrupted := append(slices.Clone(s.log[:cut]), make([]byte, zeros)...)
				logText := expectRecovery(t, s, corrupted, s.getIntactRecords(corrupted))
				if len(corrupted) > intactBytes {
					expectText(t, logText, "truncated", fmt.Sprintf("lost_bytes=%d ", len(corrupted)-intactBytes))
				}
				if role == RoleArchive && cut > intactBytes {
					expectKept(t, s.dir, logName+".tail-*", corrupted[intactBytes:], logText)
				} else if copyPath := globFiles(t, s.dir, logName+".*"); len(copyPath) > 0 {
					t.Fatalf("a %s cut at %d kept %q", role, cut, copyPath)
				}
			}
		}
	}
}

func TestAnArchiveDamagedInTheMiddleKeepsACopyAndEveryIntactRecord(t *testing.T) {
	s := newSampleDB(t, RoleArchive, records(1, 40))
	random := rand.New(rand.NewPCG(1, 2))
	for range getRoundCount(60, 3000) {
		corrupted := slices.Clone(s.log)
		for range 1 + random.IntN(3) {
			at := random.IntN(s.ends[30])
			switch span := corrupted[at : at+1+random.IntN(300)]; random.IntN(3) {
			case 0:
				corrupted[at] ^= 1 << random.IntN(8)
			case 1:
				clear(span)
			default:
				random.Shuffle(len(span), func(i, j int) { span[i], span[j] = span[j], span[i] })
			}
		}
		if bytes.Equal(corrupted, s.log) {
			continue
		}
		logText := expectRecovery(t, s, corrupted, s.getIntactRecords(corrupted))
		expectText(t, logText, "level=ERROR", "lost_bytes=", "first_offset=")
		expectKept(t, s.dir, logName+".damaged-*", corrupted, logText)
	}
}

func TestALengthThatReachesPastTheEndLosesOnlyItsOwnRecord(t *testing.T) {
	s := newSampleDB(t, RoleArchive, []Record{record(1), padRecord(record(2), 100), record(3)})
	corrupted := bytes.Replace(s.log, []byte("$100\r"), []byte("$900\r"), 1)
	expectText(t, expectRecovery(t, s, corrupted, []Record{record(1), record(3)}), "level=ERROR")
}

func TestACorruptCacheStartsEmptyAndLogsIt(t *testing.T) {
	s := newSampleDB(t, RoleCache, records(1, 5))
	for _, corrupted := range [][]byte{bytes.Replace(s.log, []byte("note 2"), []byte("nose 2"), 1), []byte("*1\r\n$0\r\n\r\n")} {
		expectText(t, expectRecovery(t, s, corrupted, nil), "starts empty")
	}
}

func scanBytes(t *testing.T, path string, log []byte) (found scanResult, commands []string) {
	t.Helper()
	fixture.Check(t, os.WriteFile(path, log, fileMode))
	file, err := os.Open(path)
	fixture.Check(t, err)
	defer file.Close()
	found, err = scan(file, func(c command) error {
		commands = append(commands, string(c.raw))
		return nil
	})
	fixture.Check(t, err)
	return found, commands
}

func TestAnyChangedByteCostsExactlyItsOwnCommandEvenIfThatQuotesAnother(t *testing.T) {
	quoted := string(newSampleDB(t, RoleArchive, records(9, 9)).log)
	dir := t.TempDir()
	db := mustOpen(t, Config{Dir: dir})
	event := fixture.Event(fixture.Key(1), 1, 1, setHeader+"$1\r\ne\r\n")
	fixture.Check(t, errors.Join(
		db.Write([]Record{{Seq: 1, JSON: event.JSON}}, nil), db.Compact(t.Context()),
		db.SetState(quoted, quoted), db.Write(nil, records(1, 1)), db.DeleteState(quoted), db.Close(),
	))
	log, scratch := readFile(t, dir, logName), filepath.Join(t.TempDir(), "log")
	_, commands := scanBytes(t, scratch, log)
	if len(commands) != 5 {
		t.Fatalf("the log has %d commands", len(commands))
	}
	at := 0
	for i, corruptedCommand := range commands {
		for range len(corruptedCommand) {
			corrupted := slices.Clone(log)
			corrupted[at] ^= 1 << (at % 8)
			found, actual := scanBytes(t, scratch, corrupted)
			if found.gapBytes != int64(len(corruptedCommand)) || !slices.Equal(actual, slices.Delete(slices.Clone(commands), i, i+1)) {
				t.Fatalf("with byte %d changed, the scan found %q", at, actual)
			}
			at++
		}
	}
}

func FuzzAnArchiveOpensWhateverItsLogHolds(f *testing.F) {
	seed, err := os.ReadFile("testdata/format1/" + logName)
	fixture.Check(f, err)
	f.Add(seed)
	f.Add([]byte("*1\r\n$0\r\n\r\n"))
	f.Add([]byte(setHeader + "$99999999999999999999\r\n"))
	f.Fuzz(func(t *testing.T, log []byte) {
		s := newSampleDB(t, RoleArchive, nil)
		s.restore(t, log)
		snapshot := mustOpen(t, Config{Dir: s.dir, ReadOnly: true})
		expectRecords(t, mustOpenWith(t, Config{Dir: s.dir}, skipSync), slices.Collect(snapshot.Records()))
	})
}
