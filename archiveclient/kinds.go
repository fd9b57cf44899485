package archiveclient

import (
	"context"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

const (
	maxPendingAccessProbes = 16
	minAccessProbeTimeout  = 10 * time.Second
	// kindProbeRate bounds the background probes per second, which clients can trigger.
	kindProbeRate  = 4
	kindProbeBurst = 16
)

// kindAccess is what an archive has shown about which kinds anonymous readers may read.
// A kind is public, restricted or unknown.
type kindAccess struct {
	served     [1 << 16 / 64]atomic.Uint64  // bit set: an anonymous fetch returned the kind
	restricted atomic.Pointer[[]nostr.Kind] // sorted: an anonymous fetch of the kind alone was refused
	changed    wait.Signal                  // raised when restricted grows
	pending    chan []nostr.Kind            // for runAccessProbes
	acceptedAt sync.Map                     // nostr.Kind to the time of a probe that was not refused
	mu         sync.Mutex                   // serialises changes of restricted
}

// IsPublicKind reports whether the archive is known to serve the kind to anonymous readers.
func (a *Archive) IsPublicKind(k nostr.Kind) bool { return a.wasServed(k) && !a.isRestricted(k) }

func (a *Archive) wasServed(k nostr.Kind) bool { return a.access.served[k/64].Load()&(1<<(k%64)) != 0 }

// PublicKinds returns the kinds for which IsPublicKind is true and IsPrivateKind is not.
func (a *Archive) PublicKinds() []nostr.Kind {
	kinds := []nostr.Kind{}
	for i := range 1 << 16 {
		if k := nostr.Kind(i); a.IsPublicKind(k) && !a.IsPrivateKind(k) {
			kinds = append(kinds, k)
		}
	}
	return kinds
}

// RestrictedKinds returns the kinds that the archive has refused to anonymous readers.
func (a *Archive) RestrictedKinds() []nostr.Kind { return *a.access.restricted.Load() }

func (a *Archive) isRestricted(k nostr.Kind) bool {
	_, found := slices.BinarySearch(a.RestrictedKinds(), k)
	return found
}

// IsPrivateKind reports whether the kind is configured as private or restricted by the archive.
func (a *Archive) IsPrivateKind(k nostr.Kind) bool {
	return a.cfg.PrivateKinds.Has(k) || a.isRestricted(k)
}

// RecordPublicKinds takes events that an anonymous fetch returned.
func (a *Archive) RecordPublicKinds(events []*nostr.Event) {
	for _, e := range events {
		a.access.served[e.Kind/64].Or(1 << (e.Kind % 64))
	}
}

// ProbeRestriction reports whether the archive refuses the kind to anonymous readers.
// The probe is a filter that no client has influenced, and its result is cached.
func (a *Archive) ProbeRestriction(ctx context.Context, k nostr.Kind) (restricted bool, err error) {
	if a.isRestricted(k) || a.WasAccepted(k) {
		return a.isRestricted(k), nil
	}
	refused, err := a.probeAccess(ctx, []nostr.Kind{k})
	if err != nil || !refused {
		if err == nil {
			a.access.acceptedAt.Store(k, a.cfg.Environment.Now())
		}
		return false, err
	}
	// An archive that has just closed itself to anonymous readers refuses every kind.
	if gated, err := a.probeGating(ctx); gated || err != nil {
		return gated, err
	}
	a.RestrictKind(k)
	return true, nil
}

// WasAccepted reports whether a probe of the kind succeeded within Config.ObservationTTL.
func (a *Archive) WasAccepted(k nostr.Kind) bool {
	at, ok := a.access.acceptedAt.Load(k)
	return ok && a.cfg.Environment.Now()-at.(int64) < int64(a.cfg.ObservationTTL)
}

func (a *Archive) probeAccess(ctx context.Context, kinds []nostr.Kind) (refused bool, err error) {
	probe := newSampleFilter(1)
	probe.Kinds = kinds
	page, err := a.Fetch(ctx, probe)
	if IsAuthError(err) {
		return true, nil
	}
	a.RecordPublicKinds(page.Events)
	return false, err
}

// probeGating reports whether the archive refuses all anonymous reads. If so it
// restarts the feed, which updates the profile.
func (a *Archive) probeGating(ctx context.Context) (gated bool, err error) {
	if gated, err = a.probeAccess(ctx, nil); gated && !a.Profile().Gated {
		a.RestartFeed()
	}
	return gated, err
}

// RestrictKind records that the archive refuses the kind to anonymous readers.
func (a *Archive) RestrictKind(k nostr.Kind) {
	a.access.mu.Lock()
	defer a.access.mu.Unlock()
	if index, found := slices.BinarySearch(a.RestrictedKinds(), k); !found {
		a.access.restricted.Store(new(slices.Insert(slices.Clone(a.RestrictedKinds()), index, k)))
		a.log.Info("the archive restricts a kind; it is private from now on", "kind", k)
		a.access.changed.Raise()
	}
}

// WatchRestrictions yields each kind that becomes restricted, and whether it was
// public before, until ctx ends. At most one iteration may run at a time.
func (a *Archive) WatchRestrictions(ctx context.Context) iter.Seq2[nostr.Kind, bool] {
	return func(yield func(nostr.Kind, bool) bool) {
		for reported := map[nostr.Kind]bool{}; a.access.changed.Await(ctx); {
			for _, k := range a.RestrictedKinds() {
				if !reported[k] && !yield(k, a.wasServed(k)) {
					return
				}
				reported[k] = true
			}
		}
	}
}

// ScheduleAccessProbes finds out in the background whether the archive refuses
// all anonymous reads, or else which of kinds it restricts. It never blocks.
func (a *Archive) ScheduleAccessProbes(kinds []nostr.Kind) {
	select {
	case a.access.pending <- kinds[:min(len(kinds), kindProbeBurst)]:
	default:
	}
}

func (a *Archive) runAccessProbes(ctx context.Context) {
	limiter := rate.NewLimiter(kindProbeRate, kindProbeBurst)
	for batch := range wait.Batches(ctx, a.access.pending, 1) {
		kinds := batch[0]
		if a.Profile().Gated || limiter.WaitN(ctx, max(len(kinds), 1)) != nil {
			continue
		}
		ctx, cancel := context.WithTimeout(ctx, max(4*a.cfg.Timeout, minAccessProbeTimeout))
		if gated, err := a.probeGating(ctx); !gated && err == nil {
			for _, k := range kinds {
				_, _ = a.ProbeRestriction(ctx, k) // after an error, the next refusal repeats it
			}
		}
		cancel()
	}
}
