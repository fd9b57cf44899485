package cache

import (
	"math"
	"math/bits"
	"math/rand/v2"
	"sync/atomic"

	"github.com/perch/perch/internal/disk"
	"github.com/perch/perch/nostr"
)

// ArchiveSet has bit i set for the i-th configured archive.
type ArchiveSet uint32

// Source says where a cached event came from. It is not persisted: a loaded
// event has every bit of Config.Archives, and At 0.
type Source struct {
	Archives ArchiveSet // which archives served it
	By       uint8      // what confirmed it last; opaque to the store
	At       int64      // when, on the caller's clock; 0 is never
}

// Entry is a stored event with its metadata.
type Entry struct {
	Event                   *nostr.Event
	Seq                     uint64 // assigned in order of arrival
	FirstSeen, LastAccessed int64  // Unix seconds; LastAccessed is 0 until it is read
	Accesses                uint32 // exact up to 256, then an estimate
	Source                  Source
}

// second is a Unix time, in half the space of an int64.
type second = uint32

const never second = math.MaxUint32

func toSecond(unix int64) second { return second(min(max(unix, 0), int64(never))) }

const (
	// halfLife is the number of seconds after which an access counts half.
	halfLife = 30 * 60
	// requestedHalfLives is how many half-lives longer a requested event is kept than one that only
	// arrived on the feed.
	requestedHalfLives = 4
	// Above maxExactAccesses, one access in accessSampleRate is counted for all, to avoid cache-line
	// contention on popular records.
	maxExactAccesses = 256
	accessSampleRate = 16
	// createdBits is the part of an eviction key that holds created_at.
	createdBits = 40
)

// record is one stored event. Readers keep pointers to its Event, so a record is never reused. The
// fields are ordered to fill a 144-byte allocation.
type record struct {
	nostr.Event

	// Readers update these without a lock.
	lastAccessed    atomic.Uint32
	accesses        atomic.Uint32
	decayedAccesses atomic.Uint32 // the part of accesses that no longer counts

	expiresAt second
	seq       uint64
	firstSeen second

	// Guarded like contents.
	nextSameHash uint32 // the next slot whose id has the same hash
	confirmedAt  int64
	archives     ArchiveSet
	confirmedBy  uint8
	isRequested  bool

	isPersisted bool // it is in the database, or being written; guarded by backlog.mu
}

func newRecord(e *nostr.Event, seq uint64, firstSeen second) *record {
	return &record{Event: *e, seq: seq, firstSeen: firstSeen, expiresAt: toSecond(e.Expiration())}
}

func (r *record) toEntry() Entry {
	return Entry{
		Event: &r.Event, Seq: r.seq, FirstSeen: int64(r.firstSeen),
		LastAccessed: int64(r.lastAccessed.Load()), Accesses: r.accesses.Load(),
		Source: Source{Archives: r.archives, By: r.confirmedBy, At: r.confirmedAt},
	}
}

func (r *record) toDiskRecord() disk.Record {
	return disk.Record{Seq: r.seq, FirstSeen: int64(r.firstSeen), JSON: r.JSON}
}

func (r *record) isExpired(now second) bool { return r.expiresAt <= now }

// getFrequency returns the access count, decayed up to the last access.
func (r *record) getFrequency() uint32 {
	decayedAccesses := r.decayedAccesses.Load() // loaded first, so that it cannot exceed accesses
	return r.accesses.Load() - decayedAccesses
}

// recordAccesses counts one access to each record.
func recordAccesses(records []*record, now second) {
	// The plain loads of this loop fetch the records in parallel, which the
	// atomic additions of the next could not.
	for _, r := range records {
		last := r.lastAccessed.Load()
		if last >= now || !r.lastAccessed.CompareAndSwap(last, now) {
			continue
		}
		if halvings := now/halfLife - last/halfLife; halvings > 0 {
			frequency := r.getFrequency() >> halvings
			r.decayedAccesses.Store(r.accesses.Load() - frequency)
		}
	}
	sampled := rand.Uint32N(accessSampleRate) == 0
	for _, r := range records {
		if r.accesses.Load() < maxExactAccesses {
			r.accesses.Add(1)
		} else if sampled {
			r.accesses.Add(accessSampleRate)
		}
	}
}

// getEvictionPriority orders records for eviction, lowest first. Its upper bits are the half-life
// in which the record's frequency will have decayed to 0. That does not change with time and only
// rises with an access, so the eviction queue need not update a record until it reaches the front.
func (r *record) getEvictionPriority() uint64 {
	decayedAt := uint64(max(r.lastAccessed.Load(), r.firstSeen) / halfLife)
	if frequency := r.getFrequency(); frequency > 0 || r.isRequested {
		decayedAt += requestedHalfLives + uint64(bits.Len32(frequency>>1))
	}
	return decayedAt<<createdBits | min(uint64(r.CreatedAt), 1<<createdBits-1)
}

// records maps slots, by which postings refer to events, to records.
type records struct{ table[*record] }

func (t *records) get(slot uint32) *record { return *t.getPointer(slot) }

// GetEvent implements posting.Events.
func (t *records) GetEvent(slot uint32) *nostr.Event { return &t.get(slot).Event }
