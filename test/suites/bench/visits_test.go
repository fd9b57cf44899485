//go:build linux

package main

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/suites/visit"
)

// parseReport returns the numbers in a report by "title/line/column".
func parseReport(report string) map[string]float64 {
	values := map[string]float64{}
	var title string
	var columns []string
	for line := range strings.SplitSeq(report, "\n") {
		cells := strings.Split(line, "|")
		if heading, found := strings.CutPrefix(line, "### "); found {
			title = heading
		} else if strings.HasPrefix(line, "| |") {
			columns = cells
		}
		for i, text := range cells {
			if value, err := strconv.ParseFloat(strings.ReplaceAll(strings.TrimSpace(text), ",", ""), 64); err == nil {
				values[title+"/"+strings.TrimSpace(cells[1])+"/"+strings.TrimSpace(columns[i])] = value
			}
		}
	}
	return values
}

func TestVisitsRunDirectAndThroughAnEdge(t *testing.T) {
	cacheDirectory := t.TempDir()
	t.Setenv("XDG_CACHE_HOME", cacheDirectory)
	var report strings.Builder
	// One visit at a time, so that a slow machine is not overloaded.
	args := strings.Fields("-only visits -edges 1 -scale 0.004 -visit-rate 6 -max-visits 1 -max-age 1s -think-time 0 -round-trip 1ms -cache-share 10 -seed 3")
	args = append(args, "-perch", os.Getenv(harness.BinaryVariable), "-clients", strings.Join(visit.ListClients(), ","), "-edge-flags", "--archive-timeout 10s")
	if err := run(t.Context(), args, &report, io.Discard); err != nil {
		t.Fatalf("%v\n%s", err, &report)
	}
	values := parseReport(report.String())
	expected := map[string]float64{"Visits: totals/local, %/direct": 0, "Visits: totals/edge CPU ms per visit/direct": 0}
	positive := []string{"Visits: totals/edge CPU ms per visit/edges: 1"}
	for _, target := range []string{"direct", "edges: 1"} {
		shapes := "Visits by query shape, " + target + "/"
		for shape, count := range map[string]float64{"own lists": 6, "notifications": 6, "write": 6, "sign-in": 3, "DMs": 3, "damus feed": 1, "live feed": 2} {
			expected[shapes+shape+"/requests"] = count
		}
		for _, line := range []string{"incomplete answers, of all requests", "visits with an error"} {
			expected["Visits: totals/"+line+"/"+target] = 0
		}
		for _, line := range []string{"archive CPU ms per visit", "archive requests per visit", "archive kB per visit"} {
			positive = append(positive, "Visits: totals/"+line+"/"+target)
		}
		for _, shape := range []string{
			"DMs", "feed", "profiles", "reactions", "parents", "amethyst feed", "amethyst references",
			"damus feed", "damus profiles", "jumble counts", "feed window",
		} {
			positive = append(positive, shapes+shape+"/events per request")
		}
		expected[shapes+"amethyst reports/events per request"] = 0
	}
	for key, value := range expected {
		if actual, found := values[key]; !found || actual != value {
			t.Errorf("%s = %v (found: %v), expected %v", key, actual, found, value)
		}
	}
	for _, key := range positive {
		if values[key] <= 0 {
			t.Errorf("%s = %v, expected a positive number", key, values[key])
		}
	}
	files, err := filepath.Glob(filepath.Join(cacheDirectory, "perch-bench", "visits-seed3-scale0.004-*.jsonl"))
	fixture.Check(t, err)
	if len(files) != 1 {
		t.Errorf("cached data files: %q, expected 1", files)
	}
	t.Log(&report)
}

func TestOnlyCompleteAnswersWithinOneRoundTripAreLocal(t *testing.T) {
	const roundTrip = 100 * time.Millisecond
	result := visit.Result{Samples: slices.Concat(
		slices.Repeat([]visit.Sample{{Shape: "feed", Latency: time.Millisecond, EventCount: 8, IsComplete: true}}, 2),
		[]visit.Sample{
			{Shape: "feed", Latency: roundTrip, IsComplete: true},
			{Shape: "feed", Latency: 2 * time.Millisecond},
			{Shape: "DMs", Latency: time.Second, IsComplete: true},
		})}
	expected := requestSummary{count: 4, incompleteCount: 1, localPercent: 50, meanEventCount: 4, p50: 1, p95: 2}
	if actual := summarizeRequests(result.GetPublicQueries(), roundTrip); actual != expected {
		t.Errorf("got %+v, expected %+v", actual, expected)
	}
}

func TestInvalidVisitFlagsAreRejectedByName(t *testing.T) {
	for args, expected := range map[string]string{
		"-clients generic,primal": `-clients: unknown client "primal"`,
		"-clients damus=0":        `weight "0" of client damus`,
		"-scale NaN":              "-scale NaN is outside",
		"-visit-rate 0":           "-visit-rate 0 is outside",
	} {
		if _, err := parseSettings(strings.Fields(args), io.Discard); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%s: got %v, expected %q", args, err, expected)
		}
	}
}
