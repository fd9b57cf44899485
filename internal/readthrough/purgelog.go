package readthrough

import (
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/lww"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/nostr"
)

const (
	purgeStatePrefix = "purges."
	// maxPurgeLogBytes holds about 8,000 purges of one id each.
	maxPurgeLogBytes = 4 << 20
	maxPurgeBytes    = maxPurgeLogBytes / 2
)

// Purge drops events from the cache of this edge and of its peers. Peers that are down apply it when they return.
func (b *Backend) Purge(f *nostr.Filter) (int, error) {
	entry := lww.Entry{Key: rand.Text(), Value: string(f.AppendJSON(nil)), Time: b.Now().UnixMilli()}
	if len(entry.Value) > maxPurgeBytes {
		return 0, fmt.Errorf("a purge of %d values takes %d bytes, over the limit of %d; split it", f.Values(), len(entry.Value), maxPurgeBytes)
	}
	b.Peers.Share(b.Group(), &peer.Message{Type: peer.Purge, Entries: []lww.Entry{entry}}, time.Now())
	b.purges.applyMu.Lock()
	defer b.purges.applyMu.Unlock()
	dropped := b.upstream.Load().cache.Purge(f, 0)
	b.recordPurges([]lww.Entry{entry})
	return dropped, nil
}

// applyPurges applies the peers' purges that this edge has not applied before.
func (b *Backend) applyPurges(entries []lww.Entry) {
	b.purges.applyMu.Lock()
	defer b.purges.applyMu.Unlock()
	var applied []lww.Entry
	for _, entry := range entries {
		var f nostr.Filter
		if b.purges.load(b.Store).Accepts(entry) && f.UnmarshalJSON([]byte(entry.Value)) == nil {
			b.upstream.Load().cache.Purge(&f, b.Now().Sub(time.UnixMilli(entry.Time)))
			applied = append(applied, entry)
		}
	}
	if len(applied) > 0 {
		b.recordPurges(applied)
	}
}

// recordPurges saves purges as applied. Their removals reach the disk first,
// since a recorded purge is never applied again.
func (b *Backend) recordPurges(entries []lww.Entry) {
	set, err := b.purges.load(b.Store), b.Store.Flush()
	if set.Merge(entries...); err == nil {
		err = errors.Join(set.Save(), b.Store.Flush())
	}
	if err != nil {
		b.Log.Error("a purge was applied but not saved to the data directory", "error", err)
	}
}

// purgeLog holds the purges that this edge has applied, each under a random key
// with its filter as the value.
type purgeLog struct {
	applyMu sync.Mutex // held from the check of a purge until it is recorded; taken before mu

	mu      sync.Mutex
	storeID string
	set     *lww.Set
}

// load returns the set, which starts anew when the store is emptied for other archives.
func (l *purgeLog) load(store *cache.Store) *lww.Set {
	l.mu.Lock()
	defer l.mu.Unlock()
	if id := store.ID(); l.set == nil || id != l.storeID {
		l.storeID, l.set = id, lww.Load(store, purgeStatePrefix, maxPurgeLogBytes)
	}
	return l.set
}
