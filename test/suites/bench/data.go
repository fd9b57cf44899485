package main

import (
	"bufio"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/renameio/v2"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/workload"
)

const corpusSeed = 1

// newWorkloadConfig dates its events from the start of this month: relays refuse old ones, and a cached file should last.
func newWorkloadConfig(seed uint64, events int) workload.Config {
	now := time.Now().UTC()
	return workload.Config{Seed: seed, Events: events, Newest: time.Date(now.Year(), now.Month(), 1, 0, 0, 0, 0, time.UTC).Unix()}
}

// loadCorpus reads the events that the relays are filled with.
func (b *bench) loadCorpus() (err error) {
	if b.corpus == nil {
		b.corpus, err = readCorpus(b.events)
	}
	return err
}

func readCorpus(n int) (*workload.Corpus, error) {
	path, err := getEventsFile(n)
	if err != nil {
		return nil, err
	}
	events, err := readEvents(path)
	if err != nil {
		return nil, err
	}
	if len(events) != n {
		return nil, fmt.Errorf("%s has %d of %d events; delete it", path, len(events), n)
	}
	return workload.NewCorpus(events), nil
}

func readEvents(path string) (events []*nostr.Event, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(text)) {
		e, err := nostr.Restore(strings.TrimSuffix(line, "\n"))
		if err != nil {
			return nil, fmt.Errorf("%s is damaged; delete it: %w", path, err)
		}
		events = append(events, &e)
	}
	return events, nil
}

// getEventsFile returns a cached JSON Lines file of n events.
func getEventsFile(n int) (string, error) {
	// An id from a small workload changes whenever the generator or the month does.
	version := workload.Generate(newWorkloadConfig(corpusSeed, 1000))[999].ID
	return cacheEvents(fmt.Sprintf("events-%d", n), version, workload.Stream(newWorkloadConfig(corpusSeed, n)))
}

// cacheEvents returns the path of a JSON Lines file in the user's cache directory.
// It consumes events only if no file has that key and version, and then deletes the key's other versions.
func cacheEvents(key string, version nostr.ID, events iter.Seq[*nostr.Event]) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "perch-bench")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	path := filepath.Join(dir, fmt.Sprintf("%s-%s.jsonl", key, version.String()[:8]))
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return path, err
	}
	outdated, _ := fs.Glob(os.DirFS(dir), key+"-*.jsonl")
	for _, name := range outdated {
		os.Remove(filepath.Join(dir, name))
	}
	return path, writeEvents(path, events)
}

func writeEvents(path string, events iter.Seq[*nostr.Event]) error {
	file, err := renameio.NewPendingFile(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	out := bufio.NewWriter(file)
	for e := range events {
		fmt.Fprintln(out, e.JSON) // Flush reports a failure
	}
	if err := out.Flush(); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}
