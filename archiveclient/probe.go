package archiveclient

import (
	"context"
	"time"

	"github.com/perch/perch/nostr"
)

// Auth says how far a relay insists on NIP-42.
type Auth string

// The degrees of Auth.
const (
	AuthNone     Auth = "none"
	AuthOptional Auth = "optional" // it lists NIP-42 or challenges, and serves anonymous readers
	AuthRequired Auth = "required"
)

// probePage is the most events that a probe asks for: one more than a common cap.
const probePage = 1001

// Report says how good an archive a relay would make.
type Report struct {
	// URL is the address without credentials.
	URL       string `json:"url"`
	Reachable bool   `json:"reachable"`
	// Latency is the time that the WebSocket took to open.
	Latency time.Duration    `json:"latency_ns,omitempty"`
	Info    *nostr.RelayInfo `json:"info,omitempty"`
	// Feed says that it accepts a subscription to everything, and serves such a filter or confirms
	// that it is empty. A probe writes nothing, so it cannot tell whether events then arrive.
	Feed      bool `json:"feed"`
	Resumable bool `json:"resumable"`
	// PageCap is the most events that it sends for one filter: as seen, else as stated, else 0.
	PageCap int `json:"page_cap,omitempty"`
	// PageCapSeen says that a page stopped at PageCap with older events behind it.
	PageCapSeen bool `json:"page_cap_seen"`
	// Hints says that its EOSE tells whether a page is the last (NIP-67).
	Hints bool `json:"hints"`
	Auth  Auth `json:"auth,omitempty"`
	// KeyAccepted says that reads which needed authentication worked with Config.Key.
	KeyAccepted bool `json:"key_accepted,omitempty"`
	// Sync says that it answered a NIP-77 request.
	Sync   bool `json:"sync"`
	Groups bool `json:"groups,omitempty"`
	// Error says why it cannot be read, and FeedError why it gives no feed.
	Error     string `json:"error,omitempty"`
	FeedError string `json:"feed_error,omitempty"`
}

// Probe tries a relay with a few reads on one connection. It publishes nothing,
// and connects only through cfg.HTTPClient. Each step has cfg.Timeout.
func Probe(ctx context.Context, cfg Config) Report {
	cfg.Metrics = nil // a label for every relay probed would have no bound
	a := New(cfg)
	r := Report{URL: a.name}
	began := time.Now()
	c, err := a.dial(ctx, linkRead, nil, nil)
	if err != nil {
		r.Error = errorText(err)
		return r
	}
	defer c.closeAndWait()
	r.Reachable, r.Latency = true, time.Since(began)
	a.refreshInfo(ctx)
	profile := a.Profile()
	r.Info, r.Resumable, r.Groups = profile.Info, profile.Resumable, profile.Groups
	if a.checkNotSelf() != nil {
		r.Error = ErrSelf.Error()
		return r
	}

	p := prober{conn: c, report: &r}
	p.feed(ctx)
	if err := p.pages(ctx); err != nil {
		r.Error = errorText(err)
	}
	_, err = c.syncEmptySet(ctx, nostr.ByIDs(nostr.ID{}), a.cfg.Timeout) // costs the relay one lookup
	r.Sync = err == nil
	if r.Auth == "" {
		if r.Auth = AuthNone; a.Profile().UsesAuth {
			r.Auth = AuthOptional
		}
	}
	return r
}

type prober struct {
	conn   *Conn
	report *Report
}

// fetch sends the limit as it is, so that the relay's own cap shows.
func (p prober) fetch(ctx context.Context, until int64, limit int) (page Page, err error) {
	f := nostr.All()
	f.Until, f.Limit = until, limit
	err = p.runWithKey(ctx, func() (err error) {
		ctx, cancel := context.WithTimeout(ctx, p.conn.archive.cfg.Timeout)
		defer cancel()
		page, err = p.conn.fetchAttributed(ctx, f)
		return err
	})
	return page, err
}

// runWithKey is Conn.withKey, and records whether request needed the key.
func (p prober) runWithKey(ctx context.Context, request func() error) error {
	err := p.conn.withKey(ctx, func() error {
		err := request()
		if refusedAs(err, nostr.PrefixAuthRequired) || p.conn.archive.Profile().Gated {
			p.report.Auth = AuthRequired
		}
		return err
	})
	p.report.KeyAccepted = p.report.KeyAccepted || (err == nil && p.report.Auth == AuthRequired && p.conn.authenticated.Load())
	return err
}

func (p prober) feed(ctx context.Context) {
	_, err := p.fetch(ctx, nostr.Forever, 0)
	if err == nil {
		err = p.runWithKey(ctx, func() error {
			_, err := p.conn.proveFeed(ctx, p.report.Resumable && p.acceptsFEED(ctx))
			return err
		})
	}
	switch {
	case err != nil:
		p.report.FeedError = errorText(err)
	case p.report.Groups:
		p.report.FeedError = "it hides events by group (NIP-29)"
	default:
		p.report.Feed = true
	}
}

// acceptsFEED reports whether the relay answers perch's FEED with EOSE.
func (p prober) acceptsFEED(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, p.conn.archive.cfg.Timeout)
	defer cancel()
	s, err := p.conn.archive.feed.open(ctx, p.conn, true)
	if s != nil {
		s.subscription.Close()
	}
	return err == nil
}

func (p prober) pages(ctx context.Context) error {
	r, limit := p.report, probePage
	if stated := p.conn.archive.getInfo().Limitation.MaxLimit; stated > 0 {
		r.PageCap, limit = stated, min(stated, limit)
	}
	page, err := p.fetch(ctx, nostr.Forever, limit)
	for isPageLimitRefusal(err) && limit > 1 {
		limit /= 2
		r.PageCap = limit
		page, err = p.fetch(ctx, nostr.Forever, limit)
	}
	if err != nil {
		return err
	}
	r.Hints = page.Hints.Has(nostr.Finish | nostr.More)
	n := len(page.Events)
	if n == 0 || page.Hints.Has(nostr.Finish|nostr.Incomplete) || (n == limit && limit != r.PageCap) {
		return nil
	}
	more := page.Hints.Has(nostr.More)
	if oldest := page.Events[n-1].CreatedAt; !more && oldest > 0 {
		older, err := p.fetch(ctx, oldest-1, 1)
		if err != nil {
			return err
		}
		more = len(older.Events) > 0
	}
	if more {
		r.PageCap, r.PageCapSeen = n, true
	}
	return nil
}
