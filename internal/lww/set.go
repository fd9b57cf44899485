// Package lww is a bounded last-writer-wins set that nodes keep in their data
// directories and merge in any order.
//
// Each change gets a local sequence number, so a peer reads only the entries
// that changed since its cursor. Over its size limit a set evicts the entries
// with the lowest Time, which are the same on every node.
package lww

import (
	"cmp"
	"encoding/json"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/tidwall/btree"
)

// entryOverhead approximates the bytes of an entry's index nodes and stored form.
const entryOverhead = 300

// Entry is the value of one key.
type Entry struct {
	Key   string `json:"key"`
	Value string `json:"value,omitempty"`
	// Of two entries with one Key the higher Version wins, then the lower Value.
	Version int64 `json:"version,omitempty"`
	// Time is when the entry was created, in Unix milliseconds.
	Time int64 `json:"time"`
}

func (e *Entry) getSize() int64 { return entryOverhead + 2*int64(len(e.Key)+len(e.Value)) }

// Storage is the key-value state of a data directory.
type Storage interface {
	State(key string) (string, bool)
	SetState(key, value string) error
	DeleteState(key string) error
	StateKeys(prefix string) []string
}

type item struct {
	Entry
	seq uint64
}

// Set is safe for concurrent use.
type Set struct {
	storage  Storage
	prefix   string
	maxBytes int64
	saveMu   sync.Mutex // serializes Save; taken before mu
	unsaved  sync.Map   // the keys that have changed

	mu      sync.Mutex
	byKey   map[string]*item
	bySeq   btree.Map[uint64, *item]
	byTime  *btree.BTreeG[*item]
	lastSeq atomic.Uint64 // it and bytes are written under mu
	bytes   atomic.Int64
}

// Load reads the set that storage holds under prefix, skipping malformed
// entries. The set keeps its newest entry even if that exceeds maxBytes.
func Load(storage Storage, prefix string, maxBytes int64) *Set {
	s := &Set{
		storage: storage, prefix: prefix, maxBytes: maxBytes, byKey: map[string]*item{},
		byTime: btree.NewBTreeG(func(a, b *item) bool { return cmp.Or(cmp.Compare(a.Time, b.Time), cmp.Compare(a.Key, b.Key)) < 0 }),
	}
	for _, key := range storage.StateKeys(prefix) {
		var entry Entry
		if value, _ := storage.State(key); json.Unmarshal([]byte(value), &entry) == nil {
			s.insert(entry)
		}
	}
	return s
}

// insert also evicts the oldest entries that exceed maxBytes.
func (s *Set) insert(entry Entry) {
	if old := s.byKey[entry.Key]; old != nil {
		s.remove(old)
	}
	added := &item{entry, s.lastSeq.Add(1)}
	s.byKey[entry.Key] = added
	s.bySeq.Set(added.seq, added)
	s.byTime.Set(added)
	s.bytes.Add(entry.getSize())
	for s.Bytes() > s.maxBytes && len(s.byKey) > 1 {
		oldest, _ := s.byTime.Min()
		s.remove(oldest)
		s.unsaved.Store(oldest.Key, nil)
	}
}

func (s *Set) remove(old *item) {
	delete(s.byKey, old.Key)
	s.bySeq.Delete(old.seq)
	s.byTime.Delete(old)
	s.bytes.Add(-old.getSize())
}

// Accepts reports whether entry is new to the set: it wins over the entry with
// its key, if any, and is not so old that it would be evicted at once.
func (s *Set) Accepts(entry Entry) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.accepts(&entry)
}

func (s *Set) accepts(entry *Entry) bool {
	if old := s.byKey[entry.Key]; old != nil {
		return cmp.Or(cmp.Compare(entry.Version, old.Version), cmp.Compare(old.Value, entry.Value)) > 0
	}
	oldest, found := s.byTime.Min()
	return !found || s.Bytes()+entry.getSize() <= s.maxBytes || s.byTime.Less(oldest, &item{Entry: *entry})
}

// Merge adds the entries that the set accepts, in memory until Save.
func (s *Set) Merge(entries ...Entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, entry := range entries {
		if s.accepts(&entry) {
			s.insert(entry)
			s.unsaved.Store(entry.Key, nil)
		}
	}
}

// Get returns the entry with that key.
func (s *Set) Get(key string) (Entry, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if found := s.byKey[key]; found != nil {
		return found.Entry, true
	}
	return Entry{}, false
}

// ListChanges returns about maxBytes of the entries that changed after cursor,
// and the cursor for the next call. Cursors start at 0 with each Load.
func (s *Set) ListChanges(cursor uint64, maxBytes int64) (entries []Entry, next uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	next = s.LastSeq()
	s.bySeq.Ascend(cursor+1, func(seq uint64, changed *item) bool {
		entries = append(entries, changed.Entry)
		if maxBytes -= changed.getSize(); maxBytes <= 0 {
			next = seq
		}
		return maxBytes > 0
	})
	return entries, next
}

// LastSeq returns the cursor after the latest change.
func (s *Set) LastSeq() uint64 { return s.lastSeq.Load() }

// Bytes returns the approximate memory that the set takes.
func (s *Set) Bytes() int64 { return s.bytes.Load() }

// Save writes the changes to storage, without fsync. After an error the next
// call writes the rest.
func (s *Set) Save() error {
	s.saveMu.Lock()
	defer s.saveMu.Unlock()
	for key := range s.unsaved.Range {
		s.unsaved.Delete(key) // first, so that a concurrent change marks it again
		if err := s.saveKey(key.(string)); err != nil {
			s.unsaved.Store(key, nil)
			return fmt.Errorf("saving state %.80q: %w", s.prefix+key.(string), err)
		}
	}
	return nil
}

func (s *Set) saveKey(key string) error {
	entry, found := s.Get(key)
	if !found {
		return s.storage.DeleteState(s.prefix + key)
	}
	value, _ := json.Marshal(entry) // strings and integers always encode
	return s.storage.SetState(s.prefix+key, string(value))
}
