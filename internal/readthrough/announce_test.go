package readthrough

import (
	"encoding/binary"
	"log/slog"
	"testing"
	"time"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func TestASecondArchivesCopyIsNotAnnouncedAfterItsIDIsDiscarded(t *testing.T) {
	store := fixture.Must(cache.Open(cache.Config{
		Role: cache.RoleCache, Archives: AllArchives(2), Budget: 1 << 20, Now: time.Now, Log: slog.New(slog.DiscardHandler),
	}))
	defer func() { fixture.Check(t, store.Close()) }()
	up := &upstream{store: store, archives: make([]*archive, 2), backend: &Backend{announced: newRecentIDs[uint64]()}}
	events := []*nostr.Event{fixture.Event(fixture.Key(1), 1, 1, "")}
	for index, expectedCount := range []int{1, 0} {
		store.Put(events[0], cache.Source{Archives: 1 << index}, true)
		if count := len(up.markAnnounced(events)); count != expectedCount {
			t.Errorf("archive %d: %d events announced, expected %d", index, count, expectedCount)
		}
		for i := range uint64(maxRecentIDs) {
			var id nostr.ID
			binary.BigEndian.PutUint64(id[24:], i)
			up.backend.announced.add(id, store.LastSeq())
		}
	}
	if _, ok := up.backend.removeAnnounced(events, 0); ok {
		t.Error("removeAnnounced accepted a position whose announcement is discarded")
	}
}
