//go:build linux

package main

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/perch/perch/test/harness"
)

// The command starts the floor by running its own binary, which here is the test's.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == floorName {
		main()
		return
	}
	os.Exit(harness.Main(m))
}

func TestWithNoRelayItMeasuresTheFloor(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	var report, progress strings.Builder
	args := strings.Fields("-only writes,feed,connections -events 1000 -connections 100 -runs 1 -time 100ms")
	if err := run(t.Context(), args, &report, &progress); err != nil {
		t.Fatalf("%v\n%s", err, &report)
	}
	for _, expected := range []string{
		`(?m)^\| feed: .* \| [1-9][0-9,.]* \|$`,
		`(?m)^\| 100 connections: p99 ms to delivery, stored \| [0-9][0-9,.]* \|$`,
		"`writes`: skipped",
	} {
		if !regexp.MustCompile(expected).MatchString(report.String()) {
			t.Errorf("the report lacks %s:\n%s", expected, &report)
		}
	}
}

func TestBadFlagsAreRefusedByName(t *testing.T) {
	for args, expected := range map[string]string{
		"-relay far=ws://relay.invalid,99": "not a loopback address",
		"-relay far=ws://192.0.2.1:80,99":  "not a loopback address",
		"-relay near=ws://127.0.0.1:1":     "NAME=URL,PID",
		"-peer floor=relay{port}":          `"floor" is empty or taken`,
		"-only reads":                      `"reads" is not a row`,
		"-runs 0":                          "-runs 0 is outside",
	} {
		// Parsing alone: nothing is dialled or started.
		if _, err := parseSettings(strings.Fields(args), &strings.Builder{}); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%s: got %v, expected %q", args, err, expected)
		}
	}
}
