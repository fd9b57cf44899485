package archiveclient

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/perch/perch/nostr"
)

func TestAFullFeedQueueBlocksTheReaderUntilItIsEmptied(t *testing.T) {
	for size, fits := range map[int]int{1: maxFeedItems, 1 << 20: maxFeedBytes >> 20} {
		synctest.Test(t, func(t *testing.T) {
			q, e := newFeedQueue(nil, maxFeedBytes), &nostr.Event{JSON: strings.Repeat("x", size)}
			go func() {
				for range fits + 1 {
					q.push(context.Background(), feedItem{event: e})
				}
			}()
			for _, expected := range []int{fits, 1} {
				synctest.Wait()
				if got := len(q.takeAll()); got != expected {
					t.Errorf("%d events of %d bytes had queued, expected %d", got, size, expected)
				}
			}
		})
	}
}

func TestAPageEndsIncompleteAtItsBoundInBytes(t *testing.T) {
	p := &collector{filter: nostr.Filter{Limit: 500}, archive: New(Config{URL: "ws://127.0.0.1"}), lifetime: t.Context(), done: make(chan struct{})}
	mebibyte := strings.Repeat("x", 1<<20)
	for i := range 100 {
		p.Event(&nostr.Event{ID: nostr.ID{byte(i)}, JSON: mebibyte})
	}
	p.EOSE(nostr.Finish)
	if page := p.page(); len(page.Events) != defaultPageBytes>>20 || page.Hints != nostr.Incomplete {
		t.Errorf("kept %d events, with %v", len(page.Events), page.Hints.Words())
	}
}
