package readthrough

import (
	"context"
	"slices"
	"sync"

	"github.com/perch/perch/internal/coveredcache"
	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// awaitEcho waits until an event that the archive has just accepted is in the
// cache, so that its writer can read it. The cache stores only the archive's
// copy, since an archive may accept what it serves to nobody.
func (a *archive) awaitEcho(ctx context.Context, e *nostr.Event, isNew bool) {
	up, isUncacheable := a.upstream, coveredcache.IsUncacheableKind(e.Kind)
	if coveredcache.IsErasure(e) || isUncacheable {
		up.cache.ApplyAccepted(a.index, e)
	}
	if coveredcache.IsErasure(e) || (isUncacheable && !e.Kind.Ephemeral()) {
		a.shareEvents(peerErased, e)
	}
	isHidden := a.IsPrivateKind(e.Kind) && (up.isKeyed || a.Profile().UsesAuth)
	if isHidden || isUncacheable || !a.FeedUp() {
		return // no read of it will come from the cache
	}
	echoed := up.echoes.add(e.ID)
	defer up.echoes.remove(e.ID, echoed)
	if !up.cache.Has(e.ID) && !up.store.IsObsolete(e) {
		a.enqueueConfirmation(confirmation{id: e.ID, isNew: isNew})
		echoed.Await(ctx)
	}
	if entry, ok := up.store.Get(e.ID); ok && isNew {
		a.shareEvents(peer.Learnt, entry.Event)
	}
}

// echoWaiters is the writers that wait for their events.
type echoWaiters struct {
	mu      sync.Mutex
	signals map[nostr.ID][]wait.Signal
}

func (w *echoWaiters) add(id nostr.ID) wait.Signal {
	w.mu.Lock()
	defer w.mu.Unlock()
	signal := wait.NewSignal()
	w.signals[id] = append(w.signals[id], signal)
	return signal
}

func (w *echoWaiters) remove(id nostr.ID, signal wait.Signal) {
	w.mu.Lock()
	defer w.mu.Unlock()
	removeFromList(w.signals, id, signal)
}

func (w *echoWaiters) notify(ids []nostr.ID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, id := range ids {
		for _, signal := range w.signals[id] {
			signal.Raise()
		}
	}
}

// removeFromList deletes value from the list at key, and the key with its last value.
func removeFromList[K, V comparable](lists map[K][]V, key K, value V) {
	if lists[key] = slices.DeleteFunc(lists[key], func(other V) bool { return other == value }); len(lists[key]) == 0 {
		delete(lists, key)
	}
}
