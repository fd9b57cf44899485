package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"time"

	"github.com/perch/perch/test/harness"
)

// measureImportExport loads the events into a new data directory with perch's own commands, and writes them out again.
func (b *bench) measureImportExport(t *table) error {
	if b.perch == "" {
		return errNoPerch
	}
	file, err := getEventsFile(b.events)
	if err != nil {
		return err
	}
	b.compare(t, candidate{name: perchName, measure: func(int) ([]measurement, error) {
		dir, err := os.MkdirTemp(b.dir, "")
		if err != nil {
			return nil, err
		}
		defer os.RemoveAll(dir)
		imported, _, err := b.runPerch("import", file, "--data", dir)
		if err != nil {
			return nil, err
		}
		exported, lines, err := b.runPerch("export", "--data", dir)
		if err == nil && lines != b.events {
			err = fmt.Errorf("%w: %d events were imported and %d exported", errWrongAnswer, b.events, lines)
		}
		return append(imported, exported...), err
	}})
	return nil
}

// runPerch times a command that handles every event once, and counts the lines that it prints.
func (b *bench) runPerch(args ...string) ([]measurement, int, error) {
	var lines lineCounter
	var output bytes.Buffer
	cmd := exec.CommandContext(b.ctx, b.perch, args...)
	cmd.Stdout, cmd.Stderr, cmd.Env = &lines, &output, harness.GetEnvironment()
	startedAt := time.Now()
	if err := b.placement.start(cmd); err != nil {
		return nil, 0, err
	}
	if err := cmd.Wait(); err != nil {
		return nil, 0, fmt.Errorf("perch %s: %w: %.400q", args[0], err, output.Bytes())
	}
	used := cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
	return []measurement{
		{args[0] + ": events per CPU second", float64(b.events) / used.Seconds()},
		{args[0] + ": seconds by the clock", time.Since(startedAt).Seconds()},
	}, int(lines), nil
}

type lineCounter int

func (c *lineCounter) Write(p []byte) (int, error) {
	*c += lineCounter(bytes.Count(p, []byte("\n")))
	return len(p), nil
}
