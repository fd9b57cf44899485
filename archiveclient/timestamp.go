package archiveclient

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/perch/perch/nostr"
)

const (
	// minPageCap is below any page cap that relays are known to have.
	minPageCap = 20
	// maxSplits bounds pager.splitCount.
	maxSplits = 64
	// capProbeInterval is the least time between measurements of an archive's page cap.
	capProbeInterval = time.Minute
)

// pageCap is what has been observed of an archive's unstated maximum page size.
type pageCap struct {
	largest   watermark // a lower bound of the cap
	truncated watermark // the largest page that was below its limit, and not the last
	probedAt  atomic.Int64
}

// exceeds reports whether a page of that size cannot have been capped.
func (c *pageCap) exceeds(size int) bool {
	return size == 0 || size < c.largest.get() || (size < minPageCap && size > c.truncated.get())
}

// mayEqual reports whether size is above 1 and as large as any observed.
func (c *pageCap) mayEqual(size int) bool { return size > 1 && size >= c.largest.get() }

func (c *pageCap) allowProbe(now int64) bool {
	last := c.probedAt.Load()
	return (last == 0 || now-last >= int64(capProbeInterval)) && c.probedAt.CompareAndSwap(last, now)
}

// proveTimestamp emits r, whose filter has one created_at, and proves that filter. Time cannot
// page through one timestamp, so a reply that may be capped is split by its keys, or else listed by NIP-77.
func (p *pager) proveTimestamp(ctx context.Context, r *reply) error {
	isComplete := r.err == nil && p.isComplete(ctx, r)
	if p.emit(r, isComplete, r.filter.Since); isComplete || r.err != nil {
		return r.err
	}
	halves := bisectFilter(&r.filter)
	if p.splitCount += len(halves); halves == nil || p.splitCount > maxSplits {
		return p.reconcile(ctx, r.filter, r.Events)
	}
	var err error
	for _, half := range halves {
		err = errors.Join(err, p.proveTimestamp(ctx, p.fetch(ctx, half)))
	}
	return err
}

// isComplete reports whether r has every match of its filter. It measures the page cap if that decides it.
func (p *pager) isComplete(ctx context.Context, r *reply) bool {
	if r.Hints.Has(nostr.Finish|nostr.More) || r.Sent >= r.filter.Limit {
		return r.Hints.Has(nostr.Finish)
	}
	observed := &p.archive.pageCap
	fetchProbe := func(until int64, limit int) *reply {
		f := newSampleFilter(limit)
		f.Until = until
		probe := p.fetch(ctx, f)
		p.probeEvents = append(p.probeEvents, probe.Events...)
		return probe
	}
	if observed.mayEqual(r.Sent) && observed.allowProbe(p.archive.cfg.Environment.Now()) {
		newest := fetchProbe(nostr.Forever, p.profile.MaxLimit)
		if newest.Sent > 0 && observed.mayEqual(r.Sent) && newest.Oldest > 0 && fetchProbe(newest.Oldest-1, 1).Sent > 0 {
			observed.truncated.raiseTo(newest.Sent)
		}
	}
	return observed.exceeds(r.Sent)
}
