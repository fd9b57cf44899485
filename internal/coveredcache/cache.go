// Package coveredcache owns an edge's cached events together with what makes them
// trustworthy: each archive's coverage and feed state, the journal, recent purges
// and pins. It does no network I/O and starts no goroutine.
//
// Its invariant is that the store has every event that an archive's coverage includes.
// So an event is stored before its coverage is granted, and coverage is revoked no
// later than an event is removed. Archives are identified by their index.
package coveredcache

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/cache/coverage"
	"github.com/perch/perch/nostr"
)

// Config is what a Cache depends on.
type Config struct {
	// Store may be read by others, but only the Cache writes to it.
	Store *cache.Store
	// Kinds has one element for each archive.
	Kinds []coverage.KindAccess
	// Hidden kinds are never stored.
	Hidden nostr.KindSet
	// MaxBytes bounds events, indexes and coverage together.
	MaxBytes int64
	// MaxAge bounds how long coverage lasts.
	MaxAge time.Duration
	// FetchTimeout bounds the time from a page's request to its commit.
	FetchTimeout time.Duration
	Now          func() time.Time
	// Epoch is the origin of Cache.Now. It must be the same for every Cache of one store.
	Epoch time.Time
}

// Cache is safe for concurrent use.
//
// The lock order is writeMu, mu, then pinsMu or the store's own locks. writeMu serialises
// changes, each of which may take long. mu is the only lock that a hit takes, so it is
// never held across a scan, a whole page or a whole eviction. The fields under mu are
// written with both locks, and may be read with either. A reader scans the store with no
// lock, then checks under mu that the scan is not stale; see isStale.
type Cache struct {
	config          Config
	store           *cache.Store
	coverageVersion atomic.Uint64
	shrunkBytes     atomic.Int64 // the current reduction of MaxBytes

	writeMu sync.Mutex
	journal journal
	purges  []purge // oldest first

	mu       sync.RWMutex
	archives []*archive
	closed   bool

	pinsMu sync.Mutex
	pins   map[*Pin]struct{}
}

type archive struct {
	index    int
	kinds    coverage.KindAccess
	coverage *coverage.Table
	feed     FeedState
}

// New returns a Cache with no coverage, whose feeds are all down.
func New(config Config) *Cache {
	c := &Cache{config: config, store: config.Store, pins: map[*Pin]struct{}{}}
	c.journal.init(config.MaxBytes / 16)
	for index, kinds := range config.Kinds {
		c.archives = append(c.archives, &archive{index: index, kinds: kinds, coverage: coverage.New(kinds, &c.coverageVersion)})
	}
	return c
}

// Close ends all hits and all changes to the store, which may then pass to another Cache.
func (c *Cache) Close() {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	c.excludeReaders(func() { c.closed = true })
}

// Now returns the cache's clock: monotonic nanoseconds, always above zero.
func (c *Cache) Now() int64 { return int64(c.config.Now().Sub(c.config.Epoch)) + 1 }

// write runs change with writeMu held, unless the cache is closed. It reports whether change ran.
func (c *Cache) write(change func()) bool {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if !c.closed {
		change()
	}
	return !c.closed
}

// excludeReaders runs a short change with mu held. The caller holds writeMu.
func (c *Cache) excludeReaders(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
}

// put stores an event. A scan that overlaps a replacement may see neither version,
// so a replacement within a covered range makes such scans stale. The caller holds writeMu.
func (c *Cache) put(a *archive, e *nostr.Event, source cache.Source, now int64, isRequested bool) {
	if (!e.Kind.Replaceable() && !e.Kind.Addressable()) || c.Has(e.ID) || !a.coverage.Covers(e, now) {
		c.store.Put(e, source, isRequested)
		return
	}
	c.excludeReaders(func() {
		if c.store.Put(e, source, isRequested) == cache.Stored {
			a.coverage.MarkReplaced(e)
		}
	})
}

// hasFrom reports whether the store has the event with the archive's mark.
func (c *Cache) hasFrom(a *archive, id nostr.ID) bool {
	entry, ok := c.store.Get(id)
	return ok && entry.Source.Archives&a.getSet() != 0
}

// Has reports whether the event is cached. It takes no lock of the Cache.
func (c *Cache) Has(id nostr.ID) bool {
	_, ok := c.store.Get(id)
	return ok
}

func (a *archive) getSet() cache.ArchiveSet { return 1 << a.index }

// newSource records that the archive served an event at that time.
func (a *archive) newSource(at int64) cache.Source {
	return cache.Source{Archives: a.getSet(), By: uint8(a.index), At: at}
}
