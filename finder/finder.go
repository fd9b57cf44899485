// Package finder discovers relays and keeps a ranked, bounded list of
// candidates for archives. It mines the tags of stored events, and, if asked
// to, queries HTTP APIs and probes the best candidates.
//
// Adding a mention to the list is idempotent. So whenever a saved
// cursor cannot be validated, the finder reads the store again from the start.
package finder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/wait"
)

// Archive is a relay whose events the store holds.
type Archive struct {
	// Name identifies its cursor and is shown among a candidate's sources, so it must hold no credentials.
	Name string
	// Mark selects its events. Zero selects all.
	Mark cache.ArchiveSet
}

// Store is what a Finder needs of a node's data: events in order of arrival, and
// key-value state. Both *cache.Store and a node's catalog implement it.
type Store interface {
	// ID changes when the store is emptied.
	ID() string
	LastSeq() uint64
	// Scan appends up to limit entries that follow afterSeq.
	Scan(dst []cache.Entry, afterSeq uint64, limit int) []cache.Entry
	State(key string) (string, bool)
	SetState(key, value string) error
	DeleteState(key string) error
	StateKeys(prefix string) []string
}

// Options holds a Finder's dependencies. Only Store is required.
type Options struct {
	Store Store
	// Archives is called at the start of each cycle. If it returns none, the whole store is one source.
	// If it is nil, the finder keeps the archives of the last saved cycle.
	Archives func() []Archive
	Log      *slog.Logger
	Metrics  prometheus.Registerer
}

// Finder is safe for concurrent use. A store must have only one at a time.
type Finder struct {
	cfg     Config
	opts    Options
	now     func() time.Time
	metrics *metrics
	guard   guard
	list    *candidateList

	cycleMu   sync.Mutex // serializes cycles, and guards persister
	persister *persister
}

// New validates the settings and loads the state that earlier cycles saved.
func New(cfg Config, opts Options) (*Finder, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	metrics, err := newMetrics(opts.Metrics)
	if err != nil {
		return nil, fmt.Errorf("registering the finder's metrics: %w", err)
	}
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	list := newCandidateList(cfg.MaxCandidates, cfg.MaxPerAuthor, metrics)
	return &Finder{
		cfg: cfg, opts: opts, now: time.Now, metrics: metrics,
		guard: guard{lookupIP: net.DefaultResolver.LookupNetIP, dialIP: new(net.Dialer).DialContext},
		list:  list, persister: newPersister(opts.Store, list, opts.Log),
	}, nil
}

// Run runs a cycle at once and then one after each interval, until ctx ends.
func (f *Finder) Run(ctx context.Context) {
	for ctx.Err() == nil {
		if err := f.Cycle(ctx); err != nil && !errors.Is(err, ctx.Err()) {
			f.opts.Log.Error("finder cycle failed", "error", err)
		}
		wait.For(ctx, time.Duration(f.cfg.Interval))
	}
}

// Cycle mines what is new, queries the sources and probes the candidates that
// are due. It fails only if saving fails or ctx ends, not if a source or a
// candidate does. Work done before the failure is kept.
func (f *Finder) Cycle(ctx context.Context) error {
	f.cycleMu.Lock()
	defer f.cycleMu.Unlock()
	defer prometheus.NewTimer(f.metrics.cycleDuration).ObserveDuration()

	archives := f.listArchives()
	f.persister.beginCycle(archives, f.cfg.API.Sources)
	if f.cfg.Events.Enabled {
		f.mine(ctx, archives)
	}
	if f.cfg.API.Enabled {
		f.querySources(ctx)
	}
	if f.cfg.Checks.Enabled {
		// Probes are slow, so save first. The save below repeats one that fails.
		_ = f.persister.save()
		f.checkCandidates(ctx)
	}
	if err := f.persister.save(); err != nil {
		return fmt.Errorf("saving the finder's state: %w", err)
	}
	return ctx.Err()
}

func (f *Finder) listArchives() (archives []Archive) {
	if f.opts.Archives != nil {
		archives = f.opts.Archives()
	} else {
		for name := range f.persister.Cursors {
			archives = append(archives, Archive{Name: name}) // a data directory does not record which archive served an event
		}
	}
	if len(archives) == 0 {
		return []Archive{{Name: "local"}}
	}
	return archives
}

// isDue reports whether a cooldown is over. A time in the future means that the
// clock was wrong, and must not suspend the work until then.
func isDue(last, now time.Time, cooldown Duration) bool {
	return last.After(now) || now.Sub(last) >= time.Duration(cooldown)
}
