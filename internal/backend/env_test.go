package backend

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

func TestACursorParsesOnlyInItsEpoch(t *testing.T) {
	if seq, ok := ParseCursor(FormatCursor("node.1", 42), "node.1"); seq != 42 || !ok {
		t.Errorf("a round trip gave %d and %v", seq, ok)
	}
	for _, cursor := range []string{"", "42", "node.1.", "node.1.-1", "node.10.42", "node.2.42"} {
		if _, ok := ParseCursor(cursor, "node.1"); ok {
			t.Errorf("%q parsed", cursor)
		}
	}
}

func TestAnUnansweredRequestDoesNotRevealTheArchivesAddress(t *testing.T) {
	env := Env{Log: slog.New(slog.DiscardHandler), Refusals: refusal.NewRecorder(nil)}
	for cause, expected := range map[error]nostr.Prefix{
		errors.New("timeout"):                       nostr.PrefixError,
		archiveclient.ErrTooLarge:                   nostr.PrefixInvalid,
		nostr.Refuse(nostr.PrefixBlocked, "banned"): nostr.PrefixBlocked,
	} {
		if refused := env.RefuseUnanswered(fmt.Errorf("archive.internal: %w", cause)); refused.Prefix != expected || strings.Contains(refused.Detail, "internal") {
			t.Errorf("%v became %q, expected prefix %q", cause, refused, expected)
		}
	}
}
