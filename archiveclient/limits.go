package archiveclient

import (
	"cmp"
	"errors"
	"sync/atomic"

	"github.com/coder/websocket"
)

// The limits of an archive that states none, and the upper bounds of stated ones.
const (
	defaultPageLimit, maxPageLimit                 = 500, 10_000
	defaultMessageLimit, maxMessageLimit           = 120_000, 16 << 20
	defaultSubscriptionLimit, maxSubscriptionLimit = 20, 500
)

const (
	// minMessageLimit is a length that every relay accepts.
	minMessageLimit = 1024
	// unusualMessageBytes is a length so unusual that one reset after it is evidence enough.
	unusualMessageBytes = 32 << 10
)

type limits struct{ page, message, subscriptions int }

// getLimits returns the stated or default limits, lowered to the observed ones.
func (a *Archive) getLimits(observed *observedLimits) limits {
	stated := a.getInfo().Limitation
	return limits{
		page:          observed.page.clamp(stated.MaxLimit, defaultPageLimit, maxPageLimit),
		message:       max(observed.message.clamp(stated.MaxMessageLength, defaultMessageLimit, maxMessageLimit), minMessageLimit),
		subscriptions: observed.subscriptions.clamp(stated.MaxSubscriptions, defaultSubscriptionLimit, maxSubscriptionLimit),
	}
}

// watermark is the highest or lowest of concurrent observations. Zero is no observation.
type watermark struct{ atomic.Int64 }

func (w *watermark) get() int { return int(w.Load()) }

func (w *watermark) raiseTo(n int) {
	for old := w.Load(); old < int64(n) && !w.CompareAndSwap(old, int64(n)); {
		old = w.Load()
	}
}

func (w *watermark) lowerTo(n int) {
	for old := w.Load(); (old == 0 || old > int64(n)) && !w.CompareAndSwap(old, int64(n)); {
		old = w.Load()
	}
}

// clamp returns stated, or fallback if it is not positive, capped by upperBound and by w.
func (w *watermark) clamp(stated, fallback, upperBound int) int {
	return min(cmp.Or(max(stated, 0), fallback), upperBound, cmp.Or(w.get(), upperBound))
}

// observedLimits are the limits that an archive has shown, whatever it states.
type observedLimits struct {
	page, message, subscriptions watermark
	resets                       atomic.Int32 // connections in a row that ended on a request of untried length
}

// reset clears the limits: an archive's settings change, and an observation may have been a coincidence.
func (l *observedLimits) reset() {
	l.page.Store(0)
	l.message.Store(0)
	l.subscriptions.Store(0)
}

// lowerMessageLimit sets the message limit to half the size of a refused call.
func (c *Conn) lowerMessageLimit(refused *call) {
	c.observed.message.lowerTo(max(int(refused.size.Load())/2, minMessageLimit))
}

// learnFromReset returns the call whose length made the archive disconnect, if one did.
// An archive that restarts looks the same, so a length below unusualMessageBytes must do it twice in a row.
func (c *Conn) learnFromReset(cause error) (offender *call) {
	if errors.Is(cause, errClosedLocally) || errors.Is(cause, errUnresponsive) {
		return nil
	}
	offender = c.findOversizedCall()
	isExplicit := websocket.CloseStatus(cause) == websocket.StatusMessageTooBig
	if offender != nil && !isExplicit && offender.size.Load() < unusualMessageBytes && c.observed.resets.Add(1) < 2 {
		return nil
	}
	c.observed.resets.Store(0)
	if offender != nil {
		c.lowerMessageLimit(offender)
	}
	return offender
}

// findOversizedCall returns the longest unanswered call, if it is longer than any
// that the archive has answered.
func (c *Conn) findOversizedCall() (longest *call) {
	size := max(c.largestAnswered.Load(), minMessageLimit)
	for _, k := range c.openCalls() {
		if !k.answered.Load() && k.size.Load() > size {
			longest, size = k, k.size.Load()
		}
	}
	return longest
}
