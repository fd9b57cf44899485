package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// ratios says which quotients of a table's columns follow them.
type ratios int

const (
	noRatios ratios = iota
	firstOverOthers
	othersOverFirst
)

type cell struct{ line, column string }

// table collects samples and prints their medians as Markdown.
type table struct {
	title   string
	ratios  ratios
	subject string // the row being measured

	lines, columns, notes []string
	samples               map[cell][]float64
}

func (t *table) addColumn(name string) {
	if !slices.Contains(t.columns, name) {
		t.columns = append(t.columns, name)
	}
}

func (t *table) add(samples []sample) {
	if t.samples == nil {
		t.samples = map[cell][]float64{}
	}
	for _, s := range samples {
		t.addColumn(s.column)
		if !slices.Contains(t.lines, s.title) {
			t.lines = append(t.lines, s.title)
		}
		key := cell{s.title, s.column}
		t.samples[key] = append(t.samples[key], s.value)
	}
}

func (t *table) addNote(column string, err error) {
	note := strings.Join(strings.Fields(fmt.Sprintf("%s %s: %v", column, "`"+t.subject+"`", err)), " ")
	if !slices.Contains(t.notes, note) {
		t.notes = append(t.notes, note)
	}
}

// median is NaN for a cell with no samples.
func (t *table) median(line, column string) float64 {
	values := slices.Sorted(slices.Values(t.samples[cell{line, column}]))
	if len(values) == 0 {
		return math.NaN()
	}
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}

func (t *table) listRatioPairs() (pairs [][2]string) {
	for _, other := range t.columns[1:] {
		switch t.ratios {
		case firstOverOthers:
			pairs = append(pairs, [2]string{t.columns[0], other})
		case othersOverFirst:
			pairs = append(pairs, [2]string{other, t.columns[0]})
		case noRatios:
		}
	}
	return pairs
}

func (t *table) print(w io.Writer) {
	if len(t.lines)+len(t.notes) == 0 {
		return
	}
	fmt.Fprintf(w, "\n### %s\n", t.title)
	if len(t.lines) > 0 {
		head := slices.Clone(t.columns)
		for _, pair := range t.listRatioPairs() {
			head = append(head, pair[0]+" ÷ "+pair[1])
		}
		fmt.Fprintf(w, "\n| | %s |\n|---|%s\n", strings.Join(head, " | "), strings.Repeat("---:|", len(head)))
	}
	for _, line := range t.lines {
		cells := []string{line}
		for _, column := range t.columns {
			cells = append(cells, formatThreeDigits(t.median(line, column)))
		}
		for _, pair := range t.listRatioPairs() {
			cells = append(cells, formatThreeDigits(t.median(line, pair[0])/t.median(line, pair[1])))
		}
		fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | "))
	}
	if len(t.notes) > 0 {
		fmt.Fprintf(w, "\n- %s\n", strings.Join(t.notes, "\n- "))
	}
}

func formatThreeDigits(value float64) string {
	if math.IsNaN(value) || math.IsInf(value, 0) {
		return ""
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
	return humanize.Commaf(rounded)
}
