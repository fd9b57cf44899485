package cache

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/perch/perch/internal/disk"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

const (
	startTime = 1_800_000_000
	ownURL    = "wss://perch.example"
	alice     = 1
	bob       = 2
	article   = 30023
)

func makePubKey(n int) nostr.PubKey { return nostr.PubKey{0xab, byte(n >> 8), byte(n)} }

// makeEvent makes an unsigned event. tags alternates names and values.
func makeEvent(by int, kind nostr.Kind, createdAt int64, content string, tags ...string) *nostr.Event {
	d := nostr.Draft{Kind: kind, CreatedAt: createdAt, Content: content}
	d.Tags = slices.Collect(slices.Chunk(tags, 2))
	return d.Unsigned(makePubKey(by))
}

func formatAddress(kind nostr.Kind, by int, d string) string {
	return fmt.Sprintf("%d:%s:%s", kind, makePubKey(by), d)
}

// testStore is a store with a clock that the test moves.
type testStore struct {
	*Store
	t     fixture.Failer
	cfg   Config
	clock atomic.Int64
}

func newTestStore(t fixture.Failer, cfg Config) *testStore {
	r := &testStore{t: t, cfg: cfg}
	r.clock.Store(startTime)
	r.cfg.Now = func() time.Time { return time.Unix(r.clock.Load(), 0) }
	r.cfg.RelayURLs, r.cfg.Archives = []string{ownURL}, 3
	r.open()
	return r
}

func openTestStore(t *testing.T, role Role, budget int64) *testStore {
	r := newTestStore(t, Config{Dir: t.TempDir(), Role: role, Budget: budget})
	t.Cleanup(func() { fixture.Check(t, r.Close()) })
	return r
}

func runInBothRoles(t *testing.T, test func(*testing.T, *testStore)) {
	for _, role := range []Role{RoleArchive, RoleCache} {
		t.Run(string(role), func(t *testing.T) { test(t, openTestStore(t, role, 0)) })
	}
}

func (r *testStore) open() {
	var err error
	r.Store, err = Open(r.cfg)
	fixture.Check(r.t, err)
}

func (r *testStore) reopen() {
	fixture.Check(r.t, r.Close())
	r.open()
}

func (r *testStore) insert(e *nostr.Event) Outcome {
	if r.Role() == RoleCache {
		return r.Put(e, Source{Archives: 3}, false)
	}
	outcomes, err := r.Commit([]*nostr.Event{e})
	fixture.Check(r.t, err)
	return outcomes[0]
}

func (r *testStore) expectOutcome(expected Outcome, events ...*nostr.Event) {
	r.t.Helper()
	for _, e := range events {
		if actual := r.insert(e); actual != expected {
			r.t.Fatalf("%s: %v, expected %v", e.JSON, actual, expected)
		}
	}
}

func (r *testStore) expectResult(f nostr.Filter, v *View, expected ...*nostr.Event) {
	r.t.Helper()
	expected = slices.SortedFunc(slices.Values(expected), nostr.NewestFirst)
	if actual := slices.Collect(r.Each(&f, v)); !slices.Equal(fixture.IDs(actual), fixture.IDs(expected)) {
		r.t.Fatalf("%v: got %d events %.3v, expected %d %.3v", f, len(actual), fixture.IDs(actual), len(expected), fixture.IDs(expected))
	}
}

func (r *testStore) expectContents(expected ...*nostr.Event) {
	r.t.Helper()
	r.expectResult(nostr.All(), nil, expected...)
}

var errDisk = errors.New("the disk has failed")

// hookedWriter runs a hook, which may fail the call, before each write and fsync.
type hookedWriter struct {
	recordWriter
	before func(put, remove []disk.Record, sync bool) error
}

func (w hookedWriter) Write(put, remove []disk.Record) error {
	if err := w.before(put, remove, false); err != nil {
		return err
	}
	return w.recordWriter.Write(put, remove)
}

func (w hookedWriter) Sync() error {
	if err := w.before(nil, nil, true); err != nil {
		return err
	}
	return w.recordWriter.Sync()
}

// setWriteHook installs a hook; nil removes it.
func (r *testStore) setWriteHook(before func(put, remove []disk.Record, sync bool) error) {
	r.backlog.flushMu.Lock()
	defer r.backlog.flushMu.Unlock()
	if r.backlog.db = r.db; before != nil {
		r.backlog.db = hookedWriter{r.db, before}
	}
}
