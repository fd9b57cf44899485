package archiveclient

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/perch/perch/nostr"
)

// maxSyncs bounds the NIP-77 sessions on one connection: each holds a set in the archive's memory.
const maxSyncs = 4

var errSyncClosed = errors.New("the NIP-77 session is closed")

// Sync is the initiator's side of one NIP-77 session. It makes one Exchange at a
// time, and must be closed. A payload travels in hex, so it may have a little
// under half of Profile.MaxMessage bytes.
type Sync struct {
	archive *Archive
	conn    *Conn // nil only if err is set
	filter  nostr.Filter

	mu   sync.Mutex
	err  error // why the session has ended
	call *call // set while the session holds a slot
}

// Sync prepares a session on this connection. Nothing is sent before its first Exchange.
func (c *Conn) Sync(f nostr.Filter) *Sync { return &Sync{archive: c.archive, filter: f, conn: c} }

// Exchange sends NEG-OPEN the first time and NEG-MSG after that, and returns the
// archive's reply. An error ends the session.
func (s *Sync) Exchange(ctx context.Context, message []byte) (reply []byte, err error) {
	ctx, cancel := s.archive.withDefaultTimeout(ctx)
	defer cancel()
	began := time.Now()
	s.mu.Lock()
	k, err := s.call, s.err
	s.mu.Unlock()

	var m nostr.RelayMessage
	switch {
	case errors.Is(err, errSyncClosed):
		return nil, err
	case err != nil:
	case k == nil:
		err = s.conn.withKey(ctx, func() (err error) {
			m, err = s.open(ctx, message)
			return err
		})
	default:
		if err = s.conn.sendRequest(ctx, k, nostr.AppendNegMsg(nil, k.id, message)); err == nil {
			m, err = s.conn.waitForReply(ctx, k)
		}
	}
	s.archive.meter.requested("sync", began, err)
	if err != nil {
		s.Close()
	}
	return m.Payload, err
}

func (s *Sync) open(ctx context.Context, message []byte) (m nostr.RelayMessage, err error) {
	c := s.conn
	s.release(nil)
	if err := c.syncSlots.acquire(ctx, c); err != nil {
		return m, err
	}
	k := &call{verb: nostr.VerbNegOpen, receiver: newReplyReceiver(nostr.VerbNegMsg), echoText: extractEchoText([]nostr.Filter{s.filter})}
	err = c.open(ctx, k, func(id string) []byte { return nostr.AppendNegOpen(nil, id, &s.filter, message) })
	s.mu.Lock()
	s.call, err = k, cmp.Or(s.err, err)
	s.mu.Unlock()
	if err != nil {
		return m, err
	}
	return c.waitForReply(ctx, k)
}

// Close ends the session, and any Exchange that waits for its reply.
func (s *Sync) Close() { s.release(errSyncClosed) }

// release ends the call and frees its slot. A cause other than nil ends the session too.
func (s *Sync) release(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err = cmp.Or(cause, s.err); s.call != nil {
		s.conn.failCall(s.call, errSyncClosed, true)
		s.conn.syncSlots.release(true)
		s.call = nil
	}
}
