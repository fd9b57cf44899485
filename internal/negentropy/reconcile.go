package negentropy

import (
	"context"
	"errors"
	"fmt"

	"github.com/perch/perch/nostr"
)

// Every round narrows the first open range sixteenfold, so a correct relay reveals a difference
// every few rounds, however small the frames. A reconciliation is allowed that many and some more.
const (
	spareRounds         = 64
	roundsPerDifference = 8
)

var (
	// ErrTooMany means that the relay holds more unknown events than maxNeed.
	ErrTooMany = errors.New("too many events to fetch")
	// ErrStalled means that the relay continues the exchange without progress.
	ErrStalled = errors.New("negentropy reconciliation makes no progress")
)

// Reconcile runs the initiator's side to its end. exchange sends a message and returns the relay's
// reply. It returns, once each, the ids that are only here (have) and only there (need), or
// ErrTooMany as soon as it needs more than maxNeed.
func (s *Set) Reconcile(
	ctx context.Context, frameLimit, maxNeed int,
	exchange func(ctx context.Context, message []byte) ([]byte, error),
) (have, need []nostr.ID, err error) {
	seenHave, seenNeed := map[nostr.ID]struct{}{}, map[nostr.ID]struct{}{}
	for rounds, message := 0, s.Open(); message != nil; rounds++ {
		if err := ctx.Err(); err != nil {
			return nil, nil, err
		}
		if rounds >= spareRounds+roundsPerDifference*(len(have)+len(need)) {
			return nil, nil, fmt.Errorf("%w after %d rounds", ErrStalled, rounds)
		}
		reply, err := exchange(ctx, message)
		if err != nil {
			return nil, nil, err
		}
		var onlyHere, onlyThere []nostr.ID
		if message, onlyHere, onlyThere, err = s.Continue(reply, frameLimit); err != nil {
			return nil, nil, err
		}
		have, need = appendUnseen(have, onlyHere, seenHave), appendUnseen(need, onlyThere, seenNeed)
		if len(need) > maxNeed {
			return nil, nil, fmt.Errorf("%w: over %d", ErrTooMany, maxNeed)
		}
	}
	return have, need, nil
}

func appendUnseen(dst, ids []nostr.ID, seen map[nostr.ID]struct{}) []nostr.ID {
	for _, id := range ids {
		if _, ok := seen[id]; !ok {
			seen[id] = struct{}{}
			dst = append(dst, id)
		}
	}
	return dst
}
