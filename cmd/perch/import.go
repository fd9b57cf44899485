package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/verify"
	"github.com/perch/perch/nostr"
)

// standardInput is the file name of standard input.
const standardInput = "-"

type importCommand struct {
	commonSettings
	storeSettings
	Files []string `arg:"" name:"file" help:"JSON Lines or a JSON array of events; - is standard input."`
}

func (c *importCommand) Run(p *process) (err error) {
	start := time.Now()
	total, err := sumFileSizes(c.Files)
	if err = errors.Join(err, c.checkCacheSize()); err != nil {
		return err
	}
	cfg := cache.Config{Role: cache.RoleArchive, Budget: int64(c.CacheSize)}
	if c.PublicURL != "" {
		cfg.RelayURLs = []string{string(c.PublicURL)}
	}
	store, err := c.openStore(cfg, p.stderr)
	if errors.Is(err, cache.ErrLocked) {
		return fmt.Errorf("%w; stop that node first, or publish the events to it", err)
	} else if err != nil {
		return err
	}
	im := &importer{
		process: p, store: store, maxBytes: int(c.MaxMessage), verifier: verify.New(),
		bar: newProgressBar(p.stderr, "importing", total, true),
	}
	err = errors.Join(im.load(c.Files), store.Close())
	_ = im.bar.Close()
	im.summary.print(p.stderr, time.Since(start))
	return errors.Join(err, im.summary.getError())
}

// sumFileSizes also finds a mistyped name before the data directory is made.
func sumFileSizes(names []string) (total int64, err error) {
	known := true
	for _, name := range names {
		if name == standardInput {
			known = false
			continue
		}
		info, err := os.Stat(name)
		if err != nil {
			return 0, err
		}
		if info.IsDir() {
			return 0, fmt.Errorf("%s is a directory; name the files in it", name)
		}
		total, known = total+info.Size(), known && info.Mode().IsRegular()
	}
	if !known || total == 0 {
		return unknownTotal, nil
	}
	return total, nil
}

// importer reads files on one goroutine, checks batches on several, and commits
// them in their order on another.
type importer struct {
	*process
	store    *cache.Store
	verifier *verify.Verifier
	maxBytes int
	bar      *progressbar.ProgressBar
	summary  importSummary // owned by commit
}

func (im *importer) load(names []string) error {
	queue := make(chan *batch, 2*runtime.GOMAXPROCS(0))
	group, ctx := errgroup.WithContext(context.Background())
	group.Go(func() error { return im.commitAll(queue) })
	for _, name := range names {
		im.readFile(ctx, name, func(b *batch) {
			b.checking.Go(func() { b.check(im.verifier) })
			select {
			case queue <- b:
			case <-ctx.Done():
			}
		})
	}
	close(queue)
	return group.Wait()
}

// readFile passes a file to enqueue in batches, until ctx ends.
func (im *importer) readFile(ctx context.Context, name string, enqueue func(*batch)) {
	source, isStream := im.stdin, name == standardInput
	if isStream {
		name = "standard input"
	} else {
		file, err := os.Open(name)
		if err != nil {
			enqueue(&batch{file: name, readErr: err})
			return
		}
		defer file.Close()
		source = file
	}
	reader := newRecordReader(io.TeeReader(source, progressWriter{im.bar}), im.maxBytes)
	b, size := &batch{file: name}, 0
	for ctx.Err() == nil {
		r, err := reader.next()
		if b.readErr = err; err != nil {
			enqueue(b)
			return
		}
		b.records, size = append(b.records, r), size+len(r.text)
		// What a stream has sent is stored before waiting for more.
		if len(b.records) >= batchRecords || size >= batchBytes || (isStream && reader.isDrained()) {
			enqueue(b)
			b, size = &batch{file: name}, 0
		}
	}
}

// progressWriter counts bytes, and hides the bar's errors, as when a file has grown, from the reader.
type progressWriter struct{ bar *progressbar.ProgressBar }

func (p progressWriter) Write(data []byte) (int, error) {
	_ = p.bar.Add(len(data))
	return len(data), nil
}

// commitAll gives one fsync to all the batches that queued during the last.
func (im *importer) commitAll(queue <-chan *batch) error {
	for first := range queue {
		events := im.collect(nil, first)
		for range len(queue) {
			events = im.collect(events, <-queue)
		}
		outcomes, err := im.store.Commit(events)
		if err != nil {
			return err
		}
		for _, outcome := range outcomes {
			im.summary.outcomes[outcome]++
		}
	}
	return nil
}

// collect waits for a batch to be checked, reports what is bad and appends the rest.
func (im *importer) collect(events []*nostr.Event, b *batch) []*nostr.Event {
	b.checking.Wait()
	for _, r := range b.records {
		switch {
		case r.err != nil:
			im.summary.bad++
			im.printError("%s:%d: %v\n", b.file, r.line, r.err)
		case r.event == nil:
			im.summary.otherMessages++
		default:
			events = append(events, r.event)
		}
	}
	if b.readErr != nil && !errors.Is(b.readErr, io.EOF) {
		im.summary.unreadFiles++
		im.printError("%s: %v\n", b.file, b.readErr)
	}
	return events
}

func (im *importer) printError(format string, args ...any) {
	if isTerminal(im.stderr) {
		format = "\r\x1b[K" + format // over the bar
	}
	fmt.Fprintf(im.stderr, format, args...)
}
