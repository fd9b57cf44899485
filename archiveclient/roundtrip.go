package archiveclient

import (
	"context"
	"time"

	"github.com/perch/perch/nostr"
)

const (
	// minResendDelay is the least time for which a reply is awaited before its absence is acted on.
	minResendDelay = 150 * time.Millisecond
	// handshakeTimeout bounds the wait for an archive's first reply on a new connection.
	handshakeTimeout = 1500 * time.Millisecond
	// minCleanHandshakes is the value of Archive.cleanHandshakes from which dial skips the
	// handshake. The loss is a race at the archive, so one success is weak evidence.
	minCleanHandshakes = 3
)

// newSentinelFilter returns a filter that matches no event and costs the archive one lookup.
func newSentinelFilter(limit int) nostr.Filter {
	f := nostr.ByIDs(nostr.ID{})
	f.Limit = limit
	return f
}

func (c *Conn) getResendDelay() time.Duration {
	return minResendDelay + 2*c.archive.profile.Load().Latency
}

// roundTrip sends sentinel REQs, with exponential backoff, until the archive replies to one.
// The archive has then read all earlier messages that it did not lose.
func (c *Conn) roundTrip(ctx context.Context) error {
	receiver := newReplyReceiver(nostr.VerbEOSE)
	for delay := c.getResendDelay(); ; delay *= 2 {
		k := &call{verb: nostr.VerbReq, receiver: receiver}
		if err := c.openFilters(ctx, k, newSentinelFilter(1)); err != nil {
			return err
		}
		defer c.finish(k, true)
		select {
		case <-receiver.next:
			return c.Err()
		case <-receiver.failure: //nolint:errcheck // CLOSED is a reply too
			return c.Err()
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(delay):
		}
	}
}

// handshake waits until the archive reads messages: nostream can lose those sent right
// after the WebSocket upgrade. It also consumes pending NOTICEs, such as a greeting. An archive that
// does not reply within handshakeTimeout is assumed to be reading.
func (c *Conn) handshake(ctx context.Context) error {
	if c.archive.getInfo().Perch.Node != "" {
		return nil // perch loses no message, and an edge would forward the sentinel
	}
	bounded, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	if c.roundTrip(bounded) != nil && ctx.Err() != nil {
		return c.reportContextError(ctx)
	}
	return c.Err()
}
