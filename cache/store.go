package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/internal/disk"
	"github.com/perch/perch/internal/lww"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// Role says whether a store has the only copy of its events.
type Role = disk.Role

// An archive never evicts. A cache can be emptied at any time.
const (
	RoleArchive = disk.RoleArchive
	RoleCache   = disk.RoleCache
)

// ErrLocked is returned by Open if another process writes to the data directory.
var ErrLocked = disk.ErrLocked

// Config selects the data directory to open, and configures the store.
type Config struct {
	// As in disk.Config.
	Dir       string
	Role      Role
	Identity  string
	LoadLimit int64
	ReadOnly  bool

	Archives  ArchiveSet // every configured archive
	Budget    int64      // bytes of memory; 0 is no limit
	RelayURLs []string   // this node's URLs in a vanish request, besides ALL_RELAYS

	Now     func() time.Time
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// Store holds events. All its methods are safe for concurrent use.
type Store struct {
	db       *disk.DB
	role     Role
	budget   int64
	clock    func() time.Time
	log      *slog.Logger
	close    func() error
	searches sync.Pool
	backlog  backlog
	removed  [causeCount]atomic.Uint64

	// writeMu serializes writers, and may be held during disk I/O.
	writeMu        sync.Mutex
	issuedSeq      uint64 // exceeds contents.lastSeq during a commit
	workSinceYield int    // see yieldLock

	// mu excludes readers while contents changes. It is held only for bounded work.
	mu       sync.RWMutex
	contents *contents
}

// Open loads a data directory and starts background maintenance.
func Open(cfg Config) (*Store, error) {
	log := cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	db, err := disk.Open(disk.Config{Dir: cfg.Dir, Role: cfg.Role, Identity: cfg.Identity, LoadLimit: cfg.LoadLimit, ReadOnly: cfg.ReadOnly, Log: log})
	if err != nil {
		return nil, err
	}
	s := &Store{
		db: db, role: db.Role(), budget: cfg.Budget, clock: cfg.Now, log: log,
		searches: sync.Pool{New: func() any { return new(search).reset() }},
		backlog:  backlog{db: db, flushSignal: wait.NewSignal()},
	}
	if s.clock == nil {
		s.clock = time.Now
	}
	s.contents = newContents(cfg.Archives, cfg.RelayURLs, s.role == RoleCache, cfg.Budget)
	if s.role == RoleArchive {
		s.contents.markers = lww.Load(db, markerStatePrefix, cmp.Or(cfg.Budget, math.MaxInt64)/tombstoneShare)
		s.backlog.markers = s.contents.markers
	}
	if err := s.start(cfg); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return s, nil
}

func (s *Store) start(cfg Config) error {
	if err := s.load(); err != nil {
		return err
	}
	// A killed process may have left records that are not durable. They must be synced before one is
	// acknowledged as a duplicate.
	if s.role == RoleArchive && !cfg.ReadOnly {
		if err := s.db.Sync(); err != nil {
			return err
		}
	}
	if cfg.Metrics != nil {
		if err := cfg.Metrics.Register(collector{s}); err != nil {
			return fmt.Errorf("registering the store's metrics: %w", err)
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	var workers sync.WaitGroup
	if !cfg.ReadOnly {
		workers.Go(func() { s.runFlushLoop(ctx) })
		workers.Go(func() { s.runMaintenanceLoop(ctx) })
	}
	s.close = sync.OnceValue(func() (err error) {
		stop()
		workers.Wait()
		if cfg.Metrics != nil {
			cfg.Metrics.Unregister(collector{s})
		}
		if !cfg.ReadOnly {
			err = errors.Join(s.backlog.flush(), s.saveAccesses())
		}
		return errors.Join(err, s.db.Close())
	})
	return nil
}

// Close stops maintenance, flushes the backlog and releases the data directory.
func (s *Store) Close() error { return s.close() }

// Flush makes all changes so far durable, those of the state included.
func (s *Store) Flush() error {
	if err := s.backlog.flush(); err != nil {
		return err
	}
	return s.db.Sync()
}

// Role returns whether the store is an archive or a cache.
func (s *Store) Role() Role { return s.role }

// ID identifies the series of sequence numbers: a cursor is valid only under the same ID.
func (s *Store) ID() string { return s.db.ID() }

func (s *Store) now() second { return min(toSecond(s.clock().Unix()), never-1) }

// Reset empties a cache, for use with other archives. It is empty even if the
// disk fails, since the old events may be ones that the new archives hide.
func (s *Store) Reset(identity string, archives ArchiveSet, relayURLs []string) error {
	if s.role != RoleCache {
		return errors.New("cannot reset an archive: it has the only copy of its events")
	}
	s.backlog.flushMu.Lock()
	defer s.backlog.flushMu.Unlock()
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	err := s.db.Reset(identity)
	s.backlog.discard()
	empty := newContents(archives, relayURLs, true, s.budget)
	empty.pins, empty.version = s.contents.pins, s.contents.version+1
	empty.indexed, empty.lastSeq, empty.replayableFrom = true, s.issuedSeq, s.issuedSeq
	s.mu.Lock()
	defer s.mu.Unlock()
	s.contents = empty
	return err
}

// SetRelayURLs sets Config.RelayURLs, and applies the stored vanish requests again, as the next
// start would.
func (s *Store) SetRelayURLs(urls []string) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	if slices.Equal(urls, s.contents.relayURLs) {
		return
	}
	vanish := nostr.All()
	vanish.Kinds = []nostr.Kind{nostr.KindVanish}
	requests := slices.Collect(s.Each(&vanish, nil))
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range requests {
		s.releaseTombstones(e)
	}
	s.contents.relayURLs = urls
	for _, e := range requests {
		s.applyDeletion(e)
	}
}

// IsVanishRequest reports whether e is a vanish request addressed to this node.
func (s *Store) IsVanishRequest(e *nostr.Event) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.contents.isVanishRequest(e)
}

// State returns a small value that is kept beside the events.
func (s *Store) State(key string) (string, bool) { return s.db.State(key) }

// SetState keeps a small value beside the events.
func (s *Store) SetState(key, value string) error { return s.db.SetState(key, value) }

// DeleteState removes a value.
func (s *Store) DeleteState(key string) error { return s.db.DeleteState(key) }

// StateKeys lists the keys given to SetState that start with prefix.
func (s *Store) StateKeys(prefix string) []string {
	return slices.DeleteFunc(s.db.StateKeys(prefix), func(key string) bool {
		return strings.HasPrefix(key, accessPrefix) || strings.HasPrefix(key, markerStatePrefix)
	})
}
