package peer_test

import (
	"bytes"
	"reflect"
	"strings"
	"testing"

	"github.com/perch/perch/internal/peer"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func samples() []*peer.Message {
	e := fixture.Event(fixture.Key(1), 1, 5, "two\nlines <&>")
	return []*peer.Message{
		{Type: peer.Fetched, Archive: 1, Filter: new(fixture.Filter(`{"#t":["a\n<"],"until":9}`)), Proved: true, ProvedSince: 3, Events: []*nostr.Event{e, e}},
		{Type: peer.Get, IDs: []nostr.ID{e.ID}, Count: 1, Marks: []uint32{3}, Payload: []byte{0, '\n'}},
	}
}

func TestAMessageComesBackAsItWasSent(t *testing.T) {
	for _, sent := range samples() {
		if got, err := peer.Decode(sent.Encode()); err != nil || !reflect.DeepEqual(got, sent) {
			t.Errorf("sent %+v, got %+v, %v", sent, got, err)
		}
	}
}

func TestBatchesFitAMessageAndLoseNothing(t *testing.T) {
	e := &nostr.Event{JSON: strings.Repeat("x", peer.MaxEventBytes/2)}
	if batches := peer.Batches([]*nostr.Event{e, e, e}); len(batches) != 2 || len(batches[0]) != 2 || len(batches[1]) != 1 {
		t.Errorf("%d batches", len(batches))
	}
}

func FuzzDecode(f *testing.F) {
	for _, m := range samples() {
		f.Add(m.Encode())
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := peer.Decode(data)
		if err != nil {
			return
		}
		again, err := peer.Decode(m.Encode())
		if err != nil || !bytes.Equal(again.Encode(), m.Encode()) {
			t.Fatalf("%q does not survive a second trip: %v", m.Encode(), err)
		}
	})
}
