package archiveclient

import (
	"strings"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func TestCopiesOfALargeEventAreParsedOnce(t *testing.T) {
	cache, content := newParseCache(), strings.Repeat("x", largeMessage)
	e, other := fixture.Event(fixture.Key(1), 1, 1, content), fixture.Event(fixture.Key(1), 1, 2, content)
	first := fixture.Must(cache.parseMessage(nostr.AppendEvent(nil, "a", e)))
	if m := fixture.Must(cache.parseMessage(nostr.AppendEvent(nil, "b", other))); m.Event.ID != other.ID {
		t.Errorf("got event %s, expected %s", m.Event.ID, other.ID)
	}
	if m := fixture.Must(cache.parseMessage(nostr.AppendEvent(nil, "c", e))); m.Event != first.Event || m.Sub != "c" {
		t.Errorf("got event %p for subscription %q, expected %p for c", m.Event, m.Sub, first.Event)
	}
	tampered := strings.Replace(string(nostr.AppendEvent(nil, "a", e)), "xx", "xy", 1)
	if m, err := cache.parseMessage([]byte(tampered)); err == nil {
		t.Errorf("a copy with other content was accepted as %s", m.Event.ID)
	}
}
