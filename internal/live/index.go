// Package live finds the subscriptions that a new event matches, and hands it
// to each of them once.
package live

import (
	"hash/maphash"
	"slices"
	"sync"

	"github.com/perch/perch/nostr"
)

const (
	// Most subscriptions are closed right after their EOSE. The newest few are
	// therefore only listed, and tried against every event; those that outlast
	// the list are indexed.
	maxListed = 32
	// A subscription with more filters than this is indexed at once.
	maxListedFilters = 8
	// keysPerLock bounds how long a subscriber keeps publishers waiting.
	keysPerLock = 256
)

// Subscriber receives matching events. Deliver must not block. It may still be
// called just after Remove.
type Subscriber interface {
	Deliver(*nostr.Event)
}

// Entry is a subscriber's record in the index. It is used once, and its exported
// fields must not change after Add.
type Entry struct {
	Filters    []nostr.Filter
	Subscriber Subscriber

	// Guarded by Index.mu.
	stage   stage
	removed bool
	seen    uint64 // the last publication that collected it
}

type stage uint8

const (
	unregistered stage = iota
	listed             // in Index.listed
	indexing           // still listed, while one goroutine indexes its keys
	indexed
)

// bucket holds the entries under one key. Removed ones stay until they are
// half of it, so that removal from a large bucket needs no search.
type bucket struct {
	entries []*Entry
	removed int
}

// Index is an inverted index of filters. It is safe for concurrent use.
type Index struct {
	keys       hasher
	candidates sync.Pool // of *[]*Entry

	mu           sync.Mutex
	listed       []*Entry // oldest first
	buckets      map[key]bucket
	publications uint64
}

// NewIndex returns an empty index.
func NewIndex() *Index {
	return &Index{
		keys:       hasher{maphash.MakeSeed()},
		buckets:    map[key]bucket{},
		candidates: sync.Pool{New: func() any { return new([]*Entry) }},
	}
}

// Add registers an entry. It receives every event published from now on.
func (x *Index) Add(entry *Entry) {
	x.mu.Lock()
	if entry.removed {
		x.mu.Unlock()
		return
	}
	entry.stage = listed
	x.listed = append(x.listed, entry)
	var promoted *Entry
	if len(entry.Filters) > maxListedFilters {
		promoted = entry
	} else if len(x.listed) > maxListed {
		promoted = x.listed[slices.IndexFunc(x.listed, func(e *Entry) bool { return e.stage == listed })]
	}
	if promoted != nil {
		promoted.stage = indexing
	}
	x.mu.Unlock()
	if promoted != nil {
		x.promote(promoted)
	}
}

func (x *Index) promote(entry *Entry) {
	x.update(entry, func(b bucket) bucket {
		b.entries = append(b.entries, entry)
		return b
	})
	x.mu.Lock()
	entry.stage = indexed
	x.unlist(entry)
	removed := entry.removed
	x.mu.Unlock()
	if removed { // Remove came in between, and left the work to us
		x.update(entry, compactBucket)
	}
}

// Remove ends an entry's deliveries. It may come before Add, and more than once.
func (x *Index) Remove(entry *Entry) {
	x.mu.Lock()
	again, stage := entry.removed, entry.stage
	entry.removed = true
	if stage == listed {
		x.unlist(entry)
	}
	x.mu.Unlock()
	if stage == indexed && !again {
		x.update(entry, compactBucket)
	}
}

func (x *Index) unlist(entry *Entry) {
	if i := slices.Index(x.listed, entry); i >= 0 {
		x.listed = slices.Delete(x.listed, i, i+1)
	}
}

func compactBucket(b bucket) bucket {
	if b.removed++; 2*b.removed >= len(b.entries) {
		return bucket{entries: slices.DeleteFunc(b.entries, func(e *Entry) bool { return e.removed })}
	}
	return b
}

// update changes the bucket of each of the entry's keys.
func (x *Index) update(entry *Entry, change func(bucket) bucket) {
	for keys := range slices.Chunk(x.keys.ofFilters(entry.Filters), keysPerLock) {
		x.mu.Lock()
		for _, k := range keys {
			if b := change(x.buckets[k]); len(b.entries) > 0 {
				x.buckets[k] = b
			} else {
				delete(x.buckets, k)
			}
		}
		x.mu.Unlock()
	}
}

// Publish delivers the event to every entry that it matches.
func (x *Index) Publish(e *nostr.Event) { x.Visit(e, func(s Subscriber) { s.Deliver(e) }) }

// Visit calls visit once for each subscriber that the event matches.
func (x *Index) Visit(e *nostr.Event, visit func(Subscriber)) {
	keys := x.keys.ofEvent(make([]key, 0, 16), e)
	scratch := x.candidates.Get().(*[]*Entry)
	candidates := *scratch

	x.mu.Lock()
	x.publications++
	candidates = x.collect(candidates, x.listed)
	for _, k := range keys {
		candidates = x.collect(candidates, x.buckets[k].entries)
	}
	x.mu.Unlock()

	for _, entry := range candidates {
		if nostr.MatchAny(entry.Filters, e) {
			visit(entry.Subscriber)
		}
	}
	clear(candidates)
	*scratch = candidates[:0]
	x.candidates.Put(scratch)
}

func (x *Index) collect(candidates, entries []*Entry) []*Entry {
	for _, entry := range entries {
		if !entry.removed && entry.seen != x.publications {
			entry.seen = x.publications
			candidates = append(candidates, entry)
		}
	}
	return candidates
}
