package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/perch/perch/test/workload"
)

const (
	coreGroup = "core"
	wideGroup = "wide"
	allGroup  = "all"
)

// section is one table of the report.
type section struct {
	title  string
	ratios ratios
	rows   []row
}

// row is what -only selects, by its name or a group. It may print several lines.
type row struct {
	name    string
	groups  []string
	measure func(*bench, *table) error
}

// listSections come in the order in which they run: rows that add events to the
// filled relays follow those that depend on the relays' contents.
func listSections() []section {
	core, wide := []string{coreGroup}, []string{wideGroup}
	return []section{
		{"Work per second of the relay's CPU time", firstOverOthers, slices.Concat(
			[]row{{"writes", core, (*bench).measureWrites}},
			makeShapeRows(workload.Shapes(), coreGroup, "queries"),
			[]row{{"burst", core, (*bench).measureBurst}})},
		{"Memory and start", firstOverOthers, []row{{"memory", core, (*bench).measureMemory}, {"start", core, (*bench).measureStartTimes}}},
		{"Held connections, each following 20 of 2,000 authors, at 200 events a second", firstOverOthers,
			[]row{{"connections", core, (*bench).measureOpenConnections}}},
		{"With permessage-deflate", firstOverOthers, []row{{"deflate", core, (*bench).measureDeflate}}},
		{"An edge's hits per second of its CPU time", firstOverOthers, []row{{"edge", core, (*bench).measureEdgeHits}}},
		{"perch's queries per second of CPU time, by transport", firstOverOthers, []row{{"transports", core, (*bench).measureTransports}}},
		{"A miss at 50 ms from the archive", noRatios, []row{{"miss", core, (*bench).measureMisses}}},
		{"Offload: 6,000 queries over 20,000 events, from a cold start", othersOverFirst, []row{{"offload", core, (*bench).measureOffload}}},
		{"Other work per second of the relay's CPU time", firstOverOthers, slices.Concat(
			makeShapeRows(workload.AwkwardShapes(), wideGroup, "awkward"),
			[]row{{"count", wide, (*bench).measureCounts}, {"sync", wide, (*bench).measureSync}, {"large", wide, (*bench).measureLargeEvents}})},
		{"Two loads at once", firstOverOthers, []row{{"churn", wide, (*bench).measureChurn}, {"contended", wide, (*bench).measureContention}}},
		{"Import and export", noRatios, []row{{"import", wide, (*bench).measureImportExport}}},
		{"From one node to a subscriber of another", noRatios, []row{{"peer", wide, (*bench).measurePeerFeed}}},
		{"Visits: totals", othersOverFirst, []row{{"visits", wide, (*bench).measureVisits}}},
	}
}

func makeShapeRows(shapes []workload.Shape, groups ...string) (rows []row) {
	for _, shape := range shapes {
		rows = append(rows, row{shape.Name, groups, func(b *bench, t *table) error { return b.measureQueries(t, shape) }})
	}
	return rows
}

func (r row) isSelectedBy(name string) bool {
	return name == allGroup || name == r.name || slices.Contains(r.groups, name)
}

func listRows() (rows []row) {
	for _, s := range listSections() {
		rows = append(rows, s.rows...)
	}
	return rows
}

func formatRowNames() string {
	var text strings.Builder
	for _, group := range []string{coreGroup, "queries", wideGroup, "awkward"} {
		text.WriteString(group + " =")
		for _, r := range listRows() {
			if r.isSelectedBy(group) {
				text.WriteString(" " + r.name)
			}
		}
		text.WriteString("\n")
	}
	return text.String() + allGroup + " = " + coreGroup + " " + wideGroup
}

func checkRowNames(names []string) error {
	for _, name := range names {
		if !slices.ContainsFunc(listRows(), func(r row) bool { return r.isSelectedBy(name) }) {
			return fmt.Errorf("-only: %q is not a row; there are\n%s", name, formatRowNames())
		}
	}
	return nil
}
