package archiveclient

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/nostr"
)

const (
	// sampleLimit is the limit of a request for the archive's newest events.
	sampleLimit = 20
	// confirmationTimeout bounds a COUNT or NIP-77 request, which an archive may ignore.
	confirmationTimeout = 2 * time.Second
)

// errUnproven means that the archive accepted the feed's subscription, which may be inactive:
// some relays answer a broad filter with a bare EOSE.
var errUnproven = errors.New("the archive returned no event for an unrestricted filter, and did not confirm that it is empty")

// newSampleFilter returns a filter for the archive's newest events.
func newSampleFilter(limit int) nostr.Filter {
	f := nostr.All()
	f.Limit = limit
	return f
}

// FetchSample returns the archive's newest events, from the shared connection.
func (a *Archive) FetchSample(ctx context.Context) (Page, error) {
	return a.Fetch(ctx, newSampleFilter(sampleLimit))
}

func (c *Conn) fetchNewest(ctx context.Context, limit int) (Page, error) {
	ctx, cancel := context.WithTimeout(ctx, c.archive.cfg.getStepTimeout())
	defer cancel()
	return c.Fetch(ctx, newSampleFilter(limit))
}

// fetchBaseline fetches the archive's newest events. If c is anonymous, the result decides Profile.Gated.
func (c *Conn) fetchBaseline(ctx context.Context) (Page, error) {
	page, err := c.fetchNewest(ctx, sampleLimit)
	if gated := IsAuthError(err); (gated || err == nil) && !c.authenticated.Load() {
		c.archive.updateProfile(func(p *Profile) { p.Gated = gated })
	}
	return page, err
}

// proveFeed returns the baseline, with a nil error if there is positive evidence that the
// archive serves an unrestricted filter on c. An accepted FEED is such evidence.
func (c *Conn) proveFeed(ctx context.Context, acceptedFEED bool) (Page, error) {
	page, err := c.fetchBaseline(ctx)
	switch {
	case acceptedFEED && !IsAuthError(err) && c.Err() == nil && ctx.Err() == nil:
		return page, nil
	case err != nil:
		return page, fmt.Errorf("fetching the newest %d events: %w", sampleLimit, err)
	case page.Sent > 0 || page.Hints.Has(nostr.Finish|nostr.More) || c.countsZero(ctx):
		return page, nil
	}
	// Hidden events may have used up sampleLimit.
	if full, err := c.fetchNewest(ctx, nostr.NoLimit); err == nil && full.Sent > 0 {
		return full, nil
	}
	if isEmpty, err := c.syncEmptySet(ctx, nostr.All(), confirmationTimeout); err == nil && isEmpty {
		return page, nil
	}
	return page, errUnproven
}

// countsZero reports whether COUNT confirms that the archive is empty.
func (c *Conn) countsZero(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, confirmationTimeout)
	defer cancel()
	count, approximate, err := c.Count(ctx, []nostr.Filter{nostr.All()})
	return err == nil && count == 0 && !approximate
}

// syncEmptySet makes one NIP-77 exchange with an empty set, and reports whether the archive's set for f is empty too.
func (c *Conn) syncEmptySet(ctx context.Context, f nostr.Filter, timeout time.Duration) (isEmpty bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	s := c.Sync(f)
	defer s.Close()
	empty := negentropy.NewSet(nil)
	reply, err := s.Exchange(ctx, empty.Open())
	if err != nil {
		return false, err
	}
	next, _, need, err := empty.Continue(reply, 0)
	return len(next) == 0 && len(need) == 0, err
}
