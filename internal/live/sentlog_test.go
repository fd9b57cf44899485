package live

import (
	"encoding/binary"
	"testing"

	"pgregory.net/rapid"

	"github.com/perch/perch/nostr"
)

func TestTheSentLogRetainsRecentEventsAndReportsDroppedOnes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var log sentLog
		var sent []*nostr.Event
		lateness := rapid.SliceOfN(rapid.Int64Range(-30, 3600), 1, 8).Draw(t, "lateness")
		catchUpEvery := rapid.IntRange(2, 500).Draw(t, "catchUpEvery")
		for i := range rapid.IntRange(1, 4*liveGenerationSize).Draw(t, "events") {
			now := int64(10_000 + i/4)
			e := &nostr.Event{CreatedAt: now - lateness[i%len(lateness)]}
			binary.BigEndian.PutUint32(e.ID[28:], uint32(i)*2654435761)
			if i%catchUpEvery == 0 {
				log.addStored([]*nostr.Event{e})
			} else if !log.addLive(e) {
				t.Fatalf("event %d passed for sent", i)
			}
			sent = append(sent, e)
			log.trim()
		}
		for i, e := range sent {
			if due := i%catchUpEvery == 0 || i >= len(sent)-liveGenerationSize || !log.HasDropped; due && !log.has(e) {
				t.Fatalf("event %d of %d is forgotten", i, len(sent))
			}
		}
	})
}
