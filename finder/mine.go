package finder

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/nostr"
)

// maxCachedURLs bounds a miner's cache of normalized URLs.
const maxCachedURLs = 8192

// mine reads each archive's new events.
func (f *Finder) mine(ctx context.Context, archives []Archive) {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(f.cfg.Events.MaxDuration))
	defer cancel()
	// The lowest cursor goes first, so that no archive starves when the timeout ends cycles.
	archives = slices.SortedStableFunc(slices.Values(archives), func(a, b Archive) int {
		return cmp.Compare(f.persister.Cursors[a.Name].Seq, f.persister.Cursors[b.Name].Seq)
	})
	cursors := make([]cursor, len(archives))
	var miners errgroup.Group
	// Mining is all CPU, and half of that is left to queries.
	miners.SetLimit(min(f.cfg.Events.ParallelRelays, max(1, runtime.GOMAXPROCS(0)/2)))
	for i, a := range archives {
		miners.Go(func() error {
			cursors[i] = f.mineArchive(ctx, a, f.persister.Cursors[a.Name])
			return nil
		})
	}
	_ = miners.Wait() // miners do not fail
	for i, a := range archives {
		f.persister.Cursors[a.Name] = cursors[i]
	}
}

// mineArchive reads from a cursor to the end of the store, or until a timeout, and returns the new cursor.
func (f *Finder) mineArchive(ctx context.Context, a Archive, at cursor) cursor {
	m := miner{Finder: f, source: a.Name, urlCache: map[string]relay{}}
	start, limit := time.Now(), time.Duration(f.cfg.Events.MaxRelayTime)
	var batch []cache.Entry
	// What arrives meanwhile waits for the next cycle, so that this one ends.
	for end := f.opts.Store.LastSeq(); at.Seq < end && ctx.Err() == nil; {
		if batch = f.opts.Store.Scan(batch[:0], at.Seq, f.cfg.Events.BatchSize); len(batch) == 0 {
			break
		}
		mined := 0
		for i := range batch {
			if stored := &batch[i]; a.Mark == 0 || stored.Source.Archives&a.Mark != 0 {
				m.mineEvent(stored)
				mined++
			}
		}
		f.metrics.mined.Add(float64(mined))
		at = newCursor(&batch[len(batch)-1])
		if limit > 0 && time.Since(start) >= limit {
			break
		}
	}
	return at
}

// miner extracts relay URLs from events, for one goroutine.
type miner struct {
	*Finder
	source   string
	urlCache map[string]relay
	found    []relay // reused for each event
}

// mineEvent adds the relays that an event names to the list.
func (m *miner) mineEvent(stored *cache.Entry) {
	e := stored.Event
	if !hasRelaySchemeInTags(e) {
		return
	}
	by := anonymous
	if !isPrivateKind(e.Kind) {
		by = hashAuthor(m.persister.salt, &e.PubKey)
	}
	m.found = m.found[:0]
	for tag := range e.AllTags() {
		for _, value := range tag[min(1, len(tag)):] {
			if !hasRelayScheme(value) {
				continue
			}
			if r := m.normalizeCached(value); r.dropReason != notDropped {
				m.metrics.dropped[r.dropReason].Inc()
			} else {
				m.found = append(m.found, r)
			}
		}
	}
	m.list.add(m.source, stored.FirstSeen, &by, m.found)
}

func (m *miner) normalizeCached(raw string) relay {
	r, isCached := m.urlCache[raw]
	if isCached {
		return r
	}
	if r = normalizeURL(raw); len(raw) <= maxURL {
		if len(m.urlCache) == maxCachedURLs {
			clear(m.urlCache)
		}
		m.urlCache[strings.Clone(raw)] = r // raw would keep its whole event alive
	}
	return r
}

// isPrivateKind reports whether a kind is a direct message or its wrapping. Their authors
// are confidential, and a gift wrap's key is used only once, so counting them
// would count one sender once for every message.
func isPrivateKind(k nostr.Kind) bool {
	return slices.Contains([]nostr.Kind{4, 13, 14, 15, nostr.KindGiftWrap}, k)
}

// hasRelaySchemeInTags looks for ws:// or wss:// before the content, skipping
// from colon to colon of the canonical JSON without reading any tag.
func hasRelaySchemeInTags(e *nostr.Event) bool {
	const beforeTags = len(`{"id":"","pubkey":"","created_at":`) + 2*64
	text := e.JSON
	for at := beforeTags; ; at++ {
		at += strings.IndexByte(text[at:], ':')
		switch {
		case text[at+1] == '/':
			if hasRelayScheme(text[at-len("ws"):]) || hasRelayScheme(text[at-len("wss"):]) {
				return true
			}
		case strings.HasSuffix(text[:at], `],"content"`):
			return false
		}
	}
}
