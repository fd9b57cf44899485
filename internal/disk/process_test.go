package disk

import (
	"bufio"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"
	"testing"

	"github.com/perch/perch/test/fixture"
)

const (
	childDirVariable = "PERCH_TEST_CHILD_DIR"
	// childWindow is how many of the newest records the writing child keeps.
	childWindow = 2 * chunkEntries
	childBatch  = 16
)

// newChildCommand returns a command that runs the current test again, with getChildDir set.
func newChildCommand(t *testing.T, dir string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.timeout=2m")
	cmd.Env = append(os.Environ(), childDirVariable+"="+dir)
	return cmd
}

func getChildDir() string { return os.Getenv(childDirVariable) }

func runChild(t *testing.T, dir string) {
	t.Helper()
	if output, err := newChildCommand(t, dir).CombinedOutput(); err != nil {
		t.Fatalf("the child failed: %v\n%s", err, output)
	}
}

func TestASecondProcessIsLockedOutButMayTakeASnapshot(t *testing.T) {
	if dir := getChildDir(); dir != "" {
		expectRefusal(t, Config{Dir: dir}, ErrLocked, "another")
		expectRecords(t, mustOpen(t, Config{Dir: dir, ReadOnly: true}), records(1, 3))
		return
	}
	dir := t.TempDir()
	fixture.Check(t, mustOpen(t, Config{Dir: dir}).Write(records(1, 3), nil))
	runChild(t, dir)
}

func TestAFullDiskRefusesWritesAtomicallyUntilSpaceIsFree(t *testing.T) {
	if dir := getChildDir(); dir != "" {
		fillTheDisk(t, dir)
		return
	}
	dir := t.TempDir()
	runChild(t, dir)
	log, logged := captureLog()
	expectRecords(t, mustOpen(t, Config{Dir: dir, Log: log}), records(2, 60))
	if logged.Len() > 0 {
		t.Fatalf("the log needed repair: %s", logged)
	}
}

// fillTheDisk runs in a child, because the limit on file size binds the whole process.
func fillTheDisk(t *testing.T, dir string) {
	db := mustOpen(t, Config{Dir: dir})
	fixture.Check(t, db.Write(records(1, 50), nil))
	size := db.FileSize()
	var unlimited syscall.Rlimit
	fixture.Check(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &unlimited))
	limit := func(bytes int64) {
		fixture.Check(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: uint64(bytes), Max: unlimited.Max}))
	}

	for freeBytes := range int64(150) {
		limit(size + freeBytes)
		if err := db.Write(records(51, 60), records(1, 1)); !errors.Is(err, syscall.EFBIG) {
			t.Fatalf("with %d bytes free, Write gave %v", freeBytes, err)
		}
		expectRecords(t, db, records(1, 50))
		if actual := len(readFile(t, dir, logName)); int64(actual) != size || db.LastSeq() != 50 {
			t.Fatalf("the log went from %d to %d bytes, and the last seq is %d", size, actual, db.LastSeq())
		}
	}
	for _, freeBytes := range []int64{0, size / 2, size} {
		limit(freeBytes)
		if err := db.Compact(t.Context()); !errors.Is(err, syscall.EFBIG) || db.dir.hasFile(rewriteName) {
			t.Fatalf("with %d bytes free, Compact gave %v", freeBytes, err)
		}
	}
	fixture.Check(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &unlimited))
	fixture.Check(t, errors.Join(db.Write(records(51, 60), records(1, 1)), db.Sync(), db.Close()))
}

func TestSIGKILLDuringWritesAndCompactionLosesNoAcknowledgedRecord(t *testing.T) {
	if dir := getChildDir(); dir != "" {
		writeAndCompact(t, dir)
		return
	}
	dir := t.TempDir()
	db := mustOpen(t, Config{Dir: dir})
	fixture.Check(t, errors.Join(db.Write(records(1, childWindow), nil), db.Close()))
	random := rand.New(rand.NewPCG(3, 4))
	for range getRoundCount(5, 200) {
		acknowledged := killAfter(t, dir, 1+random.IntN(40))
		db := mustOpen(t, Config{Dir: dir})
		stored := slices.Collect(db.Records())
		oldest := acknowledged - childWindow + 1
		stored = slices.DeleteFunc(stored, func(r Record) bool { return r.Seq < oldest || r.Seq > acknowledged })
		if !slices.Equal(stored, records(oldest, acknowledged)) || db.LastSeq() < acknowledged {
			t.Fatalf("of the records from %d to %d, %d are left", oldest, acknowledged, len(stored))
		}
		if damaged := globFiles(t, dir, "*.damaged-*"); len(damaged) > 0 {
			t.Fatalf("a kill damaged the log: %q", damaged)
		}
		// Fill in a torn batch, so that the next round starts without gaps.
		fixture.Check(t, errors.Join(db.Write(records(acknowledged+1, db.LastSeq()), nil), db.Close()))
	}
}

// killAfter kills the writing child once it has acknowledged so many batches, and
// returns the last seq that it acknowledged before it died.
func killAfter(t *testing.T, dir string, batches int) (acknowledged uint64) {
	t.Helper()
	cmd := newChildCommand(t, dir)
	output, err := cmd.StdoutPipe()
	fixture.Check(t, err)
	fixture.Check(t, cmd.Start())
	defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
	for lines := bufio.NewScanner(output); lines.Scan(); {
		acknowledged, err = strconv.ParseUint(lines.Text(), 10, 64)
		fixture.Check(t, err)
		if batches--; batches == 0 {
			fixture.Check(t, cmd.Process.Kill())
		}
	}
	if batches > 0 {
		t.Fatal("the child ended by itself")
	}
	return acknowledged
}

func writeAndCompact(t *testing.T, dir string) {
	db := mustOpen(t, Config{Dir: dir})
	failed := make(chan error, 1)
	go func() {
		var err error
		for err == nil {
			err = db.Compact(t.Context())
		}
		failed <- err
	}()
	for len(failed) == 0 {
		first, last := db.LastSeq()+1, db.LastSeq()+childBatch
		fixture.Check(t, errors.Join(db.Write(records(first, last), nil), db.Sync()))
		fmt.Println(last)
		fixture.Check(t, db.Write(nil, records(first-childWindow, last-childWindow)))
	}
	t.Fatal(<-failed)
}
