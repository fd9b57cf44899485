package negentropy

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/perch/perch/nostr"
)

// MinFrameLimit is the lowest frame limit that always leaves room for progress. A frame limit
// caps the bytes of a message to be sent, before hex doubles them; 0 means no limit.
const MinFrameLimit = 2048

const (
	// branches is the number of parts into which a range that differs is split.
	branches = 16
	// Room for what may follow a list of ids, or end a full frame: a skip, then one more range.
	closingSize    = 2*maxHeaderSize + fingerprintSize
	idListOverhead = 2*maxHeaderSize + maxVarintSize
)

var (
	// ErrMalformed is wrapped by the error for a message that breaks the protocol.
	ErrMalformed = errors.New("malformed negentropy message")
	// ErrVersion means that the other side does not speak protocol V1.
	ErrVersion = errors.New("unsupported negentropy version")
)

// Open returns the initiator's first message, which is shorter than MinFrameLimit.
func (s *Set) Open() []byte {
	r := round{set: s, out: newEncoder()}
	r.split(0, s.Len(), bound{time: infinity})
	return r.out.message
}

// Respond answers one message from an initiator. It keeps no state between messages.
func (s *Set) Respond(query []byte, frameLimit int) (reply []byte, err error) {
	r := round{set: s, out: newEncoder()}
	// To a version that it does not speak, a relay replies with just its own.
	if err := r.answer(query, frameLimit); err != nil && !errors.Is(err, ErrVersion) {
		return nil, err
	}
	return r.out.message, nil
}

// Continue takes the relay's reply and returns the initiator's next message, nil when it is done,
// with the ids found to be only here (have) and only there (need). Under a frame limit on either
// side, later rounds can report an id again.
func (s *Set) Continue(reply []byte, frameLimit int) (next []byte, have, need []nostr.ID, err error) {
	r := round{set: s, out: newEncoder(), initiator: true}
	if err := r.answer(reply, frameLimit); err != nil {
		return nil, nil, nil, err
	}
	if len(r.out.message) > 1 {
		next = r.out.message
	}
	return next, r.have, r.need, nil
}

// round is the answering of one message.
type round struct {
	set        *Set
	initiator  bool
	out        encoder
	maxLength  int // how long the message may grow while it can still be closed
	have, need []nostr.ID
}

func (r *round) answer(message []byte, frameLimit int) error {
	switch {
	case frameLimit != 0 && frameLimit < MinFrameLimit:
		return fmt.Errorf("negentropy frame limit %d is below the minimum of %d", frameLimit, MinFrameLimit)
	case len(message) == 0 || message[0]>>4 != version>>4:
		return fmt.Errorf("%w: it does not start with a version byte", ErrMalformed)
	case message[0] != version:
		return fmt.Errorf("%w %d", ErrVersion, message[0]&0xf)
	case frameLimit == 0:
		frameLimit = math.MaxInt
	}
	r.maxLength = frameLimit - closingSize

	in := decoder{rest: message[1:]}
	for start := 0; in.next(); {
		end := r.set.seek(start, &in.span.upper)
		if reached, isComplete := r.answerSpan(&in.span, start, end); !isComplete {
			r.postpone(reached, &in)
		}
		start = end
	}
	return in.err
}

// answerSpan answers for items[start:end], or for those before reached if the frame fills.
func (r *round) answerSpan(remote *span, start, end int) (reached int, isComplete bool) {
	switch {
	case remote.mode == modeSkip,
		remote.mode == modeFingerprint && [fingerprintSize]byte(remote.payload) == r.set.fingerprint(start, end):
		r.out.skip(remote.upper)
	case remote.mode == modeFingerprint:
		checkpoint := r.out
		if r.split(start, end, remote.upper); len(r.out.message) > r.maxLength {
			r.out = checkpoint
			return start, false
		}
	case r.initiator:
		r.compare(r.set.items[start:end], remote.payload)
		r.out.skip(remote.upper)
	default:
		return r.list(start, end, remote.upper)
	}
	return end, true
}

// split describes items[start:end] in more detail than one fingerprint.
func (r *round) split(start, end int, upper bound) {
	if end-start < 2*branches {
		r.out.idList(upper, r.set.items[start:end])
		return
	}
	for left := branches; left > 1; left-- {
		cut := start + (end-start)/left
		r.out.fingerprint(r.set.boundBefore(cut), r.set.fingerprint(start, cut))
		start = cut
	}
	r.out.fingerprint(upper, r.set.fingerprint(start, end))
}

// list sends as many of the ids of items[start:end] as fit.
func (r *round) list(start, end int, upper bound) (reached int, isComplete bool) {
	fit := (r.maxLength - len(r.out.message) - idListOverhead) / idSize
	if fit <= 0 {
		return start, false
	}
	if isComplete = end-start <= fit; !isComplete {
		end = start + fit
		upper = r.set.boundBefore(end)
	}
	r.out.idList(upper, r.set.items[start:end])
	return end, isComplete
}

// postpone ends a full frame with one fingerprint over all that is still unanswered, which makes
// the other side ask again. It reads the rest of the message.
func (r *round) postpone(start int, in *decoder) {
	upper := in.span.upper
	for in.next() {
		if in.span.mode != modeSkip {
			upper = in.span.upper
		}
	}
	r.out.fingerprint(upper, r.set.fingerprint(start, r.set.seek(start, &upper)))
}

// compare records how our items in a range differ from the relay's list of ids.
func (r *round) compare(local []Item, list []byte) {
	shared := make(map[nostr.ID]bool, len(list)/idSize)
	for id := range slices.Chunk(list, idSize) {
		shared[nostr.ID(id)] = false
	}
	for i := range local {
		if _, listed := shared[local[i].ID]; listed {
			shared[local[i].ID] = true
		} else {
			r.have = append(r.have, local[i].ID)
		}
	}
	for id := range slices.Chunk(list, idSize) {
		if !shared[nostr.ID(id)] {
			r.need = append(r.need, nostr.ID(id))
		}
	}
}
