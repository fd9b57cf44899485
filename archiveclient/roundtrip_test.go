package archiveclient_test

import (
	"context"
	"testing"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

// dialUntilHandshakeIsSkipped returns once Dial has sent no request.
func dialUntilHandshakeIsSkipped(t *testing.T, r testArchive) {
	t.Helper()
	fixture.WaitUntil(t, "Dial sends no request", func() bool {
		before := len(r.relay.Counters().Fetches)
		r.dialDedicated(t, nil).Close()
		return len(r.relay.Counters().Fetches) == before
	})
}

func TestDialSkipsTheHandshakeUntilAMessageIsLost(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
	r.relay.AddSilently(newNotes(1)...)
	dialUntilHandshakeIsSkipped(t, r)

	r.relay.Set(func(o *mockrelay.Options) { o.LoseEarlyMessages = time.Hour })
	c := r.dialDedicated(t, nil)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := c.Fetch(ctx, kindOneFilter)
	expectError(t, err, context.DeadlineExceeded)

	r.relay.Set(func(o *mockrelay.Options) { o.LoseEarlyMessages = 100 * time.Millisecond })
	if page, err := r.dialDedicated(t, nil).Fetch(fixture.NewContext(t), kindOneFilter); err != nil || len(page.Events) != 1 {
		t.Errorf("got %d events and %v, expected 1", len(page.Events), err)
	}
}

func TestSubscribeMakesTheHandshakeThatDialSkipped(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
	dialUntilHandshakeIsSkipped(t, r)
	r.relay.Set(func(o *mockrelay.Options) { o.LoseEarlyMessages = 100 * time.Millisecond })
	listener := &recorder{}
	_, err := r.dialDedicated(t, nil).Subscribe(fixture.NewContext(t), []nostr.Filter{fixture.Filter(`{"limit":0}`)}, listener)
	fixture.Check(t, err)
	listener.expectEntries(t, "eose[]")
	r.relay.Add(newNote(1, "live"))
	listener.expectEntries(t, "live")
}
