package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/nostr"
)

type exportCommand struct {
	commonSettings
	Filter string `arg:"" optional:"" help:"A filter in JSON, or a list of them. Without one, every event."`
}

func (c *exportCommand) Run(p *process) (err error) {
	start := time.Now()
	filters, err := c.parseFilters()
	if err != nil {
		return err
	}
	store, err := c.openStore(cache.Config{ReadOnly: true}, p.stderr)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()

	var events []*nostr.Event
	for i := range filters {
		events = slices.AppendSeq(events, store.Each(&filters[i], nil))
	}
	slices.SortFunc(events, nostr.NewestFirst)
	events = slices.CompactFunc(events, func(a, b *nostr.Event) bool { return a.ID == b.ID })
	slices.Reverse(events)

	written, err := writeEvents(p, events)
	if err != nil {
		return fmt.Errorf("writing events: %w", err)
	}
	fmt.Fprintf(p.stderr, "exported %d of %s (%s) in %s\n", len(events), english.Plural(store.Stats().Events, "event", ""),
		humanize.Bytes(written), time.Since(start).Round(time.Millisecond))
	if store.Role() == cache.RoleCache {
		fmt.Fprintln(p.stderr, "this data directory is an edge's cache, which may hold only part of its archives' events")
	}
	return nil
}

func (c *exportCommand) parseFilters() ([]nostr.Filter, error) {
	filters, err := nostr.ParseFilters([]byte(cmp.Or(c.Filter, "{}")), nostr.Limits{})
	if err != nil {
		return nil, fmt.Errorf(`the filter is not one such as '{"kinds":[1]}': %w`, err)
	}
	for _, f := range filters {
		// The store would ignore the field, and export more than requested.
		if len(f.Extra) > 0 {
			return nil, fmt.Errorf("the filter has a field that export cannot apply: %s", f.Extra)
		}
	}
	return filters, nil
}

func writeEvents(p *process, events []*nostr.Event) (written uint64, err error) {
	progressTo := p.stderr
	if isTerminal(p.stdout) {
		progressTo = io.Discard // the bar would be drawn among the events
	}
	bar := newProgressBar(progressTo, "exporting", int64(max(1, len(events))), false)
	defer bar.Close()
	out := bufio.NewWriterSize(p.stdout, 256<<10)
	for _, e := range events {
		_, _ = out.WriteString(e.JSON) // the writer keeps its error
		if err := out.WriteByte('\n'); err != nil {
			return written, err
		}
		written += uint64(len(e.JSON)) + 1
		_ = bar.Add(1)
	}
	return written, out.Flush()
}
