package cache

import (
	"context"
	"time"
)

const (
	flushInterval   = 250 * time.Millisecond
	compactInterval = 5 * time.Second
	saveInterval    = 5 * time.Minute
	// retryInterval is the delay after a failed compaction, since each attempt may fill the disk.
	retryInterval = time.Minute
)

// runFlushLoop removes expired events and flushes the backlog.
func (s *Store) runFlushLoop(ctx context.Context) {
	tick := time.NewTicker(flushInterval)
	defer tick.Stop()
	var lastErrorLogged time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		case <-s.backlog.flushSignal:
		}
		s.beginWrite()
		s.writeMu.Unlock()
		if err := s.backlog.flush(); err != nil && time.Since(lastErrorLogged) >= retryInterval {
			lastErrorLogged = time.Now()
			s.log.Error("cannot write to the data directory; serving from memory", "error", err)
		}
	}
}

// runMaintenanceLoop does the slow work, which must not delay the backlog.
func (s *Store) runMaintenanceLoop(ctx context.Context) {
	compact, save := time.NewTimer(compactInterval), time.NewTicker(saveInterval)
	defer compact.Stop()
	defer save.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-save.C:
			if err := s.saveAccesses(); err != nil {
				s.log.Warn("cannot save access statistics", "error", err)
			}
		case <-compact.C:
			compact.Reset(s.compactIfDue(ctx))
		}
	}
}

func (s *Store) compactIfDue(ctx context.Context) (delay time.Duration) {
	if s.db.NeedsCompaction() {
		if err := s.db.Compact(ctx); err != nil && ctx.Err() == nil {
			s.log.Error("cannot compact the data directory", "error", err)
			return retryInterval
		}
	}
	return compactInterval
}
