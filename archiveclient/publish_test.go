package archiveclient_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

func (r testArchive) publish(t *testing.T, e *nostr.Event) nostr.Verdict {
	t.Helper()
	verdict, err := r.Publish(t.Context(), e)
	if err != nil {
		t.Errorf("publishing: %v", err)
	}
	return verdict
}

func TestWritersShareOneConnectionAndEachGetsAVerdict(t *testing.T) {
	r := startArchive(t, mockrelay.Options{ReplyDelay: 20 * time.Millisecond}, archiveclient.Config{})
	runConcurrently(100, func(i int) {
		if verdict := r.publish(t, newSignedNote(fmt.Sprint(i/2))); !verdict.Accepted {
			t.Errorf("refused: %s", verdict.Message)
		}
	})()
	if held, made := len(r.relay.Matching(nostr.All())), len(r.relay.Counters().Headers); held != 50 || made != 3 {
		t.Errorf("%d events were stored over %d connections, expected 50 over 3", held, made)
	}
}

func TestAForgedCopyInFlightDoesNotDecideTheRealEvent(t *testing.T) {
	held := make(chan struct{})
	r := startArchive(t, mockrelay.Options{HoldVerdicts: held}, archiveclient.Config{})
	forged := nostr.Draft{Kind: 1, CreatedAt: 100, Content: "real"}.Unsigned(fixture.Key(1).PubKey())
	defer runConcurrently(1, func(int) {
		if r.publish(t, forged).Accepted {
			t.Error("the forgery was accepted")
		}
	})()
	fixture.WaitUntil(t, "the forgery is in flight", func() bool { return r.relay.Counters().Writes == 1 })
	defer runConcurrently(1, func(int) {
		if verdict := r.publish(t, newSignedNote("real")); !verdict.Accepted {
			t.Errorf("refused: %s", verdict.Message)
		}
	})()
	defer close(held)
	fixture.WaitUntil(t, "the real event waits behind it", func() bool { return r.Publishers(forged.ID) == 2 })
}

func TestARefusedWriteGetsTheArchivesReasonAndReadsGoOn(t *testing.T) {
	r := startArchive(t, mockrelay.Options{RefuseWrites: "ERROR: rate-limited: slow down"}, archiveclient.Config{})
	if verdict := r.publish(t, newSignedNote("")); verdict != (nostr.Verdict{Message: "rate-limited: slow down"}) {
		t.Errorf("verdict: %+v", verdict)
	}
	r.expectRelayResult(t, nostr.All())
}

func TestAWriteFailsWhileTheArchiveIsDownAndWorksOnceItIsBack(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
	r.publish(t, newSignedNote("first"))
	r.relay.Cut()
	_, err := r.Publish(t.Context(), newSignedNote("second"))
	expectError(t, err, archiveclient.ErrUnavailable)
	fixture.WaitUntil(t, "it is down", func() bool { return !r.Profile().Connected })
	r.relay.Restore()
	fixture.WaitUntil(t, "it is back", func() bool { return r.Profile().Connected })
	if !r.publish(t, newSignedNote("second")).Accepted {
		t.Error("refused")
	}
}

func TestALongEventIsTriedWhereAResetHarmsNoOtherWriter(t *testing.T) {
	r := startArchive(t, mockrelay.Options{MaxFrame: 500_000}, archiveclient.Config{})
	r.publish(t, newSignedNote("before"))
	if !r.publish(t, newSignedNote(newPadding(450_000))).Accepted {
		t.Error("a long event was refused by a relay that states no limit")
	}
	_, err := r.Publish(t.Context(), newSignedNote(newPadding(600_000)))
	expectError(t, err, archiveclient.ErrTooLarge)
	made := len(r.relay.Counters().Headers)
	if r.publish(t, newSignedNote("after")); len(r.relay.Counters().Headers) != made {
		t.Error("the shared connection had to be dialled again")
	}
}
