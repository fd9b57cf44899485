package peer

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/lww"
	"github.com/perch/perch/nostr"
)

const (
	// maxCursors bounds the cursors kept. A peer without one is compared in full.
	maxCursors = 256
	idsPerGet  = 4096
	// MaxFrameBytes bounds one page of an anti-entropy exchange.
	MaxFrameBytes = 4 << 20
)

// AntiEntropy reads and serves changes by cursor, so that a round in which a peer has
// nothing new is one small request. Each backend has one replicated set.
type AntiEntropy struct {
	nodeID  string
	store   *cache.Store
	cursors *lru.Cache[cursorKey, Position]
}

type cursorKey struct {
	peerEpoch, storeID string
	generation         int
}

// NewAntiEntropy returns one with no cursors. nodeID must differ for each process.
func NewAntiEntropy(nodeID string, store *cache.Store) *AntiEntropy {
	cursors, _ := lru.New[cursorKey, Position](maxCursors) // fails only for a size below 1
	return &AntiEntropy{nodeID, store, cursors}
}

// Round is one anti-entropy round with one peer.
type Round struct {
	Cursor, Head Position
	IsFirst      bool   // there was no cursor for the peer
	Commit       func() // saves Cursor for the next round
	ask          Ask
}

// BeginRound passes the changes of the peer's replicated set to merge. A new generation invalidates all cursors.
func (a *AntiEntropy) BeginRound(ctx context.Context, ask Ask, generation int, merge func([]lww.Entry)) (*Round, error) {
	head, err := Request(ctx, ask, &Message{Type: Head})
	if err != nil {
		return nil, err
	}
	key := cursorKey{head.Position.Epoch, a.store.ID(), generation}
	cursor, isKnown := a.cursors.Get(key)
	r := &Round{Cursor: cursor, Head: head.Position, IsFirst: !isKnown, ask: ask}
	r.Commit = func() { a.cursors.Add(key, r.Cursor) }
	for r.Cursor.SetSeq < r.Head.SetSeq {
		reply, err := r.RequestChanges(ctx, SetChanges)
		if err != nil {
			return nil, err
		}
		merge(reply.Entries)
	}
	return r, nil
}

// RequestChanges returns the next page of SetChanges or EventChanges, and advances the cursor.
func (r *Round) RequestChanges(ctx context.Context, changes Type) (*Message, error) {
	r.Cursor.Epoch = r.Head.Epoch
	reply, err := Request(ctx, r.ask, &Message{Type: changes, Position: r.Cursor})
	if err != nil {
		return nil, err
	}
	if reply.Position == r.Cursor {
		return nil, fmt.Errorf("the peer's reply to %q did not advance cursor %+v", changes, r.Cursor)
	}
	r.Cursor = reply.Position
	return reply, nil
}

// FetchMissing requests those of ids that the store lacks, and yields each reply. An error is the last item.
func (a *AntiEntropy) FetchMissing(ctx context.Context, ask Ask, ids []nostr.ID) iter.Seq2[*Message, error] {
	return func(yield func(*Message, error) bool) {
		ids = slices.DeleteFunc(ids, func(id nostr.ID) bool { _, isStored := a.store.Get(id); return isStored })
		for len(ids) > 0 {
			reply, err := Request(ctx, ask, &Message{Type: Get, IDs: ids[:min(len(ids), idsPerGet)]})
			if err == nil && (reply.Count < 1 || reply.Count > int64(len(ids))) {
				err = fmt.Errorf("the peer answered for %d of %d ids", reply.Count, len(ids))
			}
			if !yield(reply, err) || err != nil {
				return
			}
			ids = ids[reply.Count:]
		}
	}
}

// Answer answers Head, SetChanges, EventChanges and Get.
func (a *AntiEntropy) Answer(request *Message, set *lww.Set) (*Message, error) {
	head := Position{Epoch: a.nodeID + a.store.ID(), SetSeq: set.LastSeq(), EventSeq: a.store.LastSeq()}
	reply := &Message{Type: request.Type, Position: request.Position}
	cursor := &reply.Position
	if (request.Type == SetChanges || request.Type == EventChanges) && cursor.Epoch != head.Epoch {
		return nil, errors.New("the cursor's epoch has ended: the node restarted or emptied its store")
	}
	switch request.Type {
	case Head:
		reply.Position = head
	case SetChanges:
		reply.Entries, cursor.SetSeq = set.ListChanges(cursor.SetSeq, MaxFrameBytes)
	case EventChanges:
		page := a.store.Scan(nil, cursor.EventSeq, idsPerGet)
		cursor.EventSeq = head.EventSeq
		for _, entry := range page {
			reply.IDs, cursor.EventSeq = append(reply.IDs, entry.Event.ID), entry.Seq
		}
	case Get:
		for bytes := 0; reply.Count < int64(len(request.IDs)) && bytes < MaxEventBytes/4; reply.Count++ {
			if entry, ok := a.store.Get(request.IDs[reply.Count]); ok {
				reply.Events, reply.Marks = append(reply.Events, entry.Event), append(reply.Marks, uint32(entry.Source.Archives))
				bytes += len(entry.Event.JSON)
			}
		}
	default:
		return nil, fmt.Errorf("a peer sent the unknown request %.32q", request.Type)
	}
	return reply, nil
}
