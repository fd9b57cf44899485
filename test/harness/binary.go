package harness

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// BinaryVariable holds the path of the program under test. If it is set, Main builds nothing.
const BinaryVariable = "PERCH_TEST_BINARY"

// Main builds perch, with the race detector if the tests have it, and runs them.
func Main(m *testing.M) (exitCode int) {
	if os.Getenv(BinaryVariable) != "" {
		return m.Run()
	}
	dir, err := os.MkdirTemp("", "perch-test")
	if err == nil {
		defer os.RemoveAll(dir)
		path := filepath.Join(dir, "perch")
		err = errors.Join(Build("./cmd/perch", path), os.Setenv(BinaryVariable, path))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "building perch:", err)
		return 1
	}
	return m.Run()
}

// GetBuildFlags returns the flags with which `go build` reuses the packages compiled for the running test.
func GetBuildFlags() []string {
	info, _ := debug.ReadBuildInfo()
	race := slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
	return []string{"-buildvcs=false", fmt.Sprint("-race=", race)}
}

// Build builds a main package, given relative to the repository's root, into outputPath.
func Build(packagePath, outputPath string) error {
	cmd := exec.Command("go", slices.Concat([]string{"build", "-ldflags=-w", "-o", outputPath}, GetBuildFlags())...)
	cmd.Dir, cmd.Stderr = filepath.Join(getRepositoryRoot(), packagePath), os.Stderr
	return errors.Join(cmd.Run(), dependOnSources())
}

func getRepositoryRoot() string {
	_, here, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(here), "..", "..")
}

// dependOnSources lists the repository's directories. go test caches a result until
// a file that the test process read changes, and does not track the child's build.
func dependOnSources() error {
	return filepath.WalkDir(getRepositoryRoot(), func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && (entry.Name() == ".git" || entry.Name() == "node_modules") && entry.IsDir() {
			return fs.SkipDir
		}
		return nil
	})
}

// GetEnvironment omits the user's perch settings, which could name real archives or peers.
func GetEnvironment() []string {
	return slices.DeleteFunc(os.Environ(), func(variable string) bool { return strings.HasPrefix(variable, "PERCH_") })
}

// NewCommand returns a perch command that is killed when ctx ends.
func NewCommand(ctx context.Context, tb fixture.TB, args ...string) *exec.Cmd {
	tb.Helper()
	binary := os.Getenv(BinaryVariable)
	if binary == "" {
		tb.Fatalf("TestMain must call harness.Main")
	}
	fixture.Check(tb, dependOnSources())
	cmd := exec.CommandContext(ctx, binary, args...)
	cmd.Env = append(GetEnvironment(), "GORACE=atexit_sleep_ms=0")
	setParentDeathSignal(cmd)
	return cmd
}

// RunCommand runs a command that must succeed, and returns its standard output.
func RunCommand(tb fixture.TB, stdin string, args ...string) string {
	tb.Helper()
	var stdout, stderr bytes.Buffer
	cmd := NewCommand(tb.Context(), tb, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	if err := cmd.Run(); err != nil {
		tb.Fatalf("perch %s: %v\n%s", strings.Join(args, " "), err, &stderr)
	}
	return stdout.String()
}

// ImportEvents loads events into a data directory.
func ImportEvents(tb fixture.TB, dir string, events ...*nostr.Event) {
	tb.Helper()
	RunCommand(tb, fixture.Lines(events), "import", "-", "--data", dir)
}

// ExportEvents returns the events of a data directory, oldest first.
func ExportEvents(tb fixture.TB, dir string) (events []*nostr.Event) {
	tb.Helper()
	for line := range strings.Lines(RunCommand(tb, "", "export", "--data", dir)) {
		e, err := nostr.ParseEvent([]byte(line))
		fixture.Check(tb, err)
		events = append(events, e)
	}
	return events
}
