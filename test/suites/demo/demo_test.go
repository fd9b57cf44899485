package main

import (
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/perch/perch/test/harness"
)

func TestMain(m *testing.M) { os.Exit(harness.Main(m)) }

func TestMissBecomesHitOnTwoEdgesAndNoDirectoryRemains(t *testing.T) {
	temp := t.TempDir()
	t.Setenv("TMPDIR", temp)
	var out strings.Builder
	if err := run(t.Context(), []string{"-perch", os.Getenv("PERCH_TEST_BINARY"), "-events", "1000", "-duration", "500ms"}, &out); err != nil {
		t.Fatalf("%v\n%s", err, &out)
	}
	for _, expected := range []string{
		`edge 1 +20 events .*fwd=`,
		`edge 1, again +20 events .*; hit`,
		`edge 2, never asked +20 events .*; hit`,
		`Dashboard: http://127\.0\.0\.1:\d+`,
		`edge 3 +ws://127\.0\.0\.1:\d+`,
		`[1-9]\d* queries answered, [1-9]\d* notes published`,
	} {
		if !regexp.MustCompile(expected).MatchString(out.String()) {
			t.Errorf("the output lacks %s:\n%s", expected, &out)
		}
	}
	if left, _ := filepath.Glob(filepath.Join(temp, "*")); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestAMissingProgramIsAnErrorThatNamesIt(t *testing.T) {
	t.Setenv("PERCH_TEST_BINARY", "") // restored afterwards
	missing := filepath.Join(t.TempDir(), "absent")
	if err := run(t.Context(), []string{"-perch", missing, "-events", "1000"}, io.Discard); err == nil || !strings.Contains(err.Error(), missing) {
		t.Errorf("got %v", err)
	}
}

func TestUnboundedRunsAreRefusedByName(t *testing.T) {
	for _, args := range []string{"-duration 0s", "-duration 25h0m0s", "-events 5"} {
		if _, err := parseSettings(strings.Fields(args), io.Discard); err == nil || !strings.Contains(err.Error(), args) {
			t.Errorf("%s: got %v", args, err)
		}
	}
}
