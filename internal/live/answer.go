package live

import "github.com/perch/perch/nostr"

// CacheStatus says what the cache did for an answer.
type CacheStatus uint8

// Of an answer with several parts, the highest status counts.
const (
	Hit    CacheStatus = iota // the node's own store was enough
	Miss                      // the cache was filled from the archives first
	Bypass                    // an archive answered past the cache
	Stale                     // an archive did not answer, so the answer is from the cache
)

func (c CacheStatus) String() string { return [...]string{"hit", "miss", "bypass", "stale"}[c] }

// End describes a stored answer.
type End struct {
	Hints   nostr.Hints
	Cache   CacheStatus
	Private bool // the answer depends on who asked
}

// Complete reports whether the answer has every event that its filters and limits select.
func (e End) Complete() bool { return !e.Hints.Has(nostr.Incomplete) }

// Answer is a whole stored answer, newest first.
type Answer struct {
	Events []*nostr.Event
	End
}
