// Package coverage records within which ranges a cache holds every event that an
// archive holds. It is pure: no I/O, and the caller supplies the time.
//
// A filter is split into keys: an id, an author, a tag value, or everything.
// Each key has a few entries, each a range of created_at under the filter's
// other conditions. A wider entry includes a narrower one.
package coverage

import (
	"hash/maphash"
	"iter"
	"slices"
	"sync/atomic"

	"github.com/perch/perch/nostr"
)

const (
	maxEntriesPerKey = 16
	// All filters that name only kinds share one key.
	maxEntriesOfEverything = 128
)

// Key identifies one id, author or tag value, or everything. It is a 64-bit
// hash under a secret seed.
type Key uint64

const everything Key = 0

// scope is what an entry asks of events besides its key and range. Equal scopes
// are one object.
type scope struct {
	filter   nostr.Filter
	name     string // the filter's JSON
	refCount int
}

// entry says: of the key's events within scope, all from since to until are cached.
type entry struct {
	scope        *scope
	since, until int64
	expires      int64
}

func (e *entry) spans(createdAt int64) bool { return e.since <= createdAt && createdAt <= e.until }

type record struct {
	entries []entry
	granted int64        // when it last gained an entry
	version uint64       // the table's version at its last Grant or MarkReplaced
	uses    atomic.Int32 // incremented by readers, decremented by Trim
}

// Table is one archive's coverage. Methods that change it need exclusive access;
// the others may run concurrently.
type Table struct {
	seed       maphash.Seed
	kinds      KindAccess
	version    *atomic.Uint64
	records    map[Key]*record
	scopes     map[string]*scope
	queue      []Key // every key once, in the order that Trim visits them
	keptCount  int   // consecutive keys that Trim has kept because of keepFrom
	bytes      int64
	exclusions []exclusion // nil until the first Exclude
}

// KindAccess says which kinds an archive serves to anonymous readers. A kind that is private, or not known
// to be public, may be omitted from an answer that did not name it. Its methods must not block.
type KindAccess interface {
	IsPublicKind(nostr.Kind) bool
	IsPrivateKind(nostr.Kind) bool
}

// New returns an empty table. It increments version, which several tables may share; see HasChangedSince.
func New(kinds KindAccess, version *atomic.Uint64) *Table {
	t := &Table{seed: maphash.MakeSeed(), kinds: kinds, version: version}
	t.Clear()
	return t
}

// Clear revokes all coverage.
func (t *Table) Clear() {
	t.records, t.scopes, t.queue, t.bytes = map[Key]*record{}, map[string]*scope{}, nil, 0
}

// Len counts the keys.
func (t *Table) Len() int { return len(t.records) }

// ListKeys returns the filter's keys along Split's dimension. It may run concurrently with any method.
func (t *Table) ListKeys(f *nostr.Filter) []Key {
	d := Split(f)
	keys := make([]Key, d.Len(f))
	for i := range keys {
		keys[i] = t.getKey(f, d, i)
	}
	return keys
}

// getKey returns the filter's i-th key along a dimension.
func (t *Table) getKey(f *nostr.Filter, d Dimension, i int) Key {
	switch d {
	case Everything:
		return everything
	case IDs:
		return t.idKey(&f.IDs[i])
	case Authors:
		return t.authorKey(&f.Authors[i])
	}
	return t.tagKey(f.Tags[d].Name, f.Tags[d].Values[i])
}

func (t *Table) idKey(id *nostr.ID) Key { return Key(maphash.Bytes(t.seed, id[:])) }

func (t *Table) authorKey(author *nostr.PubKey) Key { return ^Key(maphash.Bytes(t.seed, author[:])) }

func (t *Table) tagKey(name, value string) Key {
	return Key(maphash.String(t.seed, name)*31 + maphash.String(t.seed, value))
}

// visitKeys calls visit for each key of the event except its id, until visit returns false.
func (t *Table) visitKeys(e *nostr.Event, visit func(Key) bool) {
	if !visit(everything) || !visit(t.authorKey(&e.PubKey)) {
		return
	}
	for name, value := range e.Tags() {
		if !visit(t.tagKey(name, value)) {
			return
		}
	}
}

// iterateRecords yields the records of the keys that the event falls under.
func (t *Table) iterateRecords(e *nostr.Event) iter.Seq[*record] {
	return func(yield func(*record) bool) {
		visit := func(k Key) bool {
			r := t.records[k]
			return r == nil || yield(r)
		}
		if len(t.records) > 0 && visit(t.idKey(&e.ID)) {
			t.visitKeys(e, visit)
		}
	}
}

// Grant records that every event that matches f is cached, until expires. The
// filter's limit plays no part, and it must have no all-of condition.
func (t *Table) Grant(f *nostr.Filter, now, expires int64) {
	if f.Impossible() {
		return
	}
	d := Split(f)
	granted := entry{scope: t.intern(d.rest(f)), since: f.Since, until: f.Until, expires: expires}
	version := t.version.Add(1)
	for i := range d.Len(f) {
		k := t.getKey(f, d, i)
		r := t.records[k]
		if r == nil {
			r = &record{}
			t.records[k], t.queue, t.bytes = r, append(t.queue, k), t.bytes+recordBytes
		}
		r.granted, r.version = now, version
		if k == everything {
			t.add(r, granted, now, maxEntriesOfEverything)
		} else {
			t.add(r, granted, now, maxEntriesPerKey)
		}
	}
}

// add merges the new entry with the overlapping and adjacent ones of its scope.
// The result expires with its oldest part.
func (t *Table) add(r *record, added entry, now int64, maxCount int) {
	t.retain(added.scope)
	t.drop(r, func(old *entry) bool {
		if old.expires <= now {
			return true
		}
		if old.scope != added.scope || old.since-1 > added.until || added.since-1 > old.until {
			return false
		}
		if old.since < added.since || old.until > added.until {
			added.since, added.until = min(added.since, old.since), max(added.until, old.until)
			added.expires = min(added.expires, old.expires)
		}
		return true
	})
	// The oldest grant is dropped, not the first to expire: with jitter that may be
	// the newest, on which a query still depends.
	if len(r.entries) >= maxCount {
		t.release(r.entries[0].scope)
		r.entries = slices.Delete(r.entries, 0, 1)
	}
	r.entries = append(r.entries, added)
}

// drop removes the entries for which shouldDrop, which may also change them, is true.
func (t *Table) drop(r *record, shouldDrop func(*entry) bool) {
	kept := r.entries[:0]
	for i := range r.entries {
		if e := &r.entries[i]; shouldDrop(e) {
			t.release(e.scope)
		} else {
			kept = append(kept, *e)
		}
	}
	clear(r.entries[len(kept):])
	r.entries = kept
}

// RevokeEvent raises the lower bound of every range that includes the event. Splitting
// the range would cost a request for each evicted event later.
func (t *Table) RevokeEvent(e *nostr.Event) {
	for r := range t.iterateRecords(e) {
		t.drop(r, func(existing *entry) bool {
			if existing.spans(e.CreatedAt) && existing.scope.filter.Match(e) {
				existing.since = e.CreatedAt + 1
			}
			return existing.since > existing.until
		})
	}
}

// RevokeFilter revokes the coverage of the filter's keys.
func (t *Table) RevokeFilter(f *nostr.Filter) {
	d := Split(f)
	for i := range d.Len(f) {
		if r := t.records[t.getKey(f, d, i)]; r != nil {
			t.drop(r, func(*entry) bool { return true })
		}
	}
}

// Covers reports whether the event lies in a covered range: whether the cache
// must have it if the archive does.
func (t *Table) Covers(e *nostr.Event, now int64) bool {
	for r := range t.iterateRecords(e) {
		for i := range r.entries {
			if existing := &r.entries[i]; existing.expires > now && existing.spans(e.CreatedAt) && existing.scope.filter.Match(e) {
				return true
			}
		}
	}
	return false
}
