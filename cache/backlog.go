package cache

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/perch/perch/internal/disk"
	"github.com/perch/perch/internal/lww"
	"github.com/perch/perch/internal/wait"
)

const (
	// maxBacklog is the most events that wait to be written. Further ones stay in memory only.
	maxBacklog = 1 << 16
	// These bound one commit, because BuntDB never shrinks its write buffer.
	recordsPerWrite = 512
	bytesPerWrite   = 1 << 20
	// flushThresholdBytes of removed events trigger a flush, since the database keeps them in memory
	// until then.
	flushThresholdBytes = 1 << 20
)

// recordWriter is the part of disk.DB that events are written through.
type recordWriter interface {
	Write(put, remove []disk.Record) error
	Sync() error
}

// backlog holds the changes that are not yet written to the database. Removals are never dropped,
// and are bounded by the number of records in the database.
type backlog struct {
	db          recordWriter
	markers     *lww.Set    // nil on a cache
	flushMu     sync.Mutex  // held while writing to db; taken before Store.writeMu
	flushSignal wait.Signal // requests a flush before the next tick

	overflowed, failed atomic.Uint64 // events that were not written, by reason

	mu       sync.Mutex
	puts     map[uint64]*record
	removals []disk.Record
	// A crash keeps any subset of a commit. So a record that supersedes others is removed from an
	// archive's file only after an fsync has made their removal durable.
	deferredRemovals []disk.Record
	removedBytes     int // of both lists, since the last flush
}

func (b *backlog) put(r *record) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.puts) >= maxBacklog {
		b.overflowed.Add(1)
		return
	}
	if b.puts == nil {
		b.puts = map[uint64]*record{}
	}
	if b.puts[r.seq] = r; len(b.puts) == maxBacklog/16 {
		b.flushSignal.Raise()
	}
}

func (b *backlog) remove(r *record, isDeferred bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case !r.isPersisted:
		delete(b.puts, r.seq)
		return
	case isDeferred:
		b.deferredRemovals = append(b.deferredRemovals, r.toDiskRecord())
	default:
		b.removals = append(b.removals, r.toDiskRecord())
	}
	if b.removedBytes += len(r.JSON); b.removedBytes >= flushThresholdBytes {
		b.flushSignal.Raise()
	}
}

func (b *backlog) discard() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.puts, b.removals, b.deferredRemovals = nil, nil, nil
}

// flush writes the whole backlog. It takes the puts one commit at a time, with the removals in
// between, so that it retains no event that is evicted meanwhile.
func (b *backlog) flush() error {
	b.flushMu.Lock()
	defer b.flushMu.Unlock()
	b.mu.Lock()
	pending := slices.Sorted(maps.Keys(b.puts))
	b.mu.Unlock()
	for {
		err := b.flushRemovals()
		if err != nil || len(pending) == 0 {
			return err
		}
		if pending, err = b.flushPuts(pending); err != nil {
			return err
		}
	}
}

// flushRemovals keeps the removals for the next call if it fails. Repeating one
// has no effect. The caller holds b.flushMu.
func (b *backlog) flushRemovals() (err error) {
	b.mu.Lock()
	immediate, deferred := b.removals, b.deferredRemovals
	b.removals, b.deferredRemovals, b.removedBytes = nil, nil, 0
	b.mu.Unlock()
	defer func() {
		if err != nil {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.removals, b.deferredRemovals = append(immediate, b.removals...), append(deferred, b.deferredRemovals...)
		}
	}()
	// A marker is written before the record from which a restart could rebuild it is removed.
	if b.markers != nil {
		if err := b.markers.Save(); err != nil {
			return err
		}
	}
	if err := b.deleteRecords(immediate); err != nil || len(deferred) == 0 {
		return err
	}
	if err := b.db.Sync(); err != nil {
		return err
	}
	return b.deleteRecords(deferred)
}

func (b *backlog) deleteRecords(records []disk.Record) error {
	for chunk := range slices.Chunk(records, recordsPerWrite) {
		if err := b.db.Write(nil, chunk); err != nil {
			return err
		}
	}
	return nil
}

// flushPuts writes one commit of the records with the pending sequence numbers. It does not retry
// after an error, because a cache need not persist them.
func (b *backlog) flushPuts(pending []uint64) (rest []uint64, err error) {
	var taken []*record
	b.mu.Lock()
	for bytes := 0; len(pending) > 0 && len(taken) < recordsPerWrite && bytes < bytesPerWrite; pending = pending[1:] {
		if r := b.puts[pending[0]]; r != nil {
			delete(b.puts, r.seq)
			r.isPersisted, taken, bytes = true, append(taken, r), bytes+len(r.JSON)
		}
	}
	if len(b.puts) == 0 {
		b.puts = nil // a map never shrinks
	}
	b.mu.Unlock()

	unwritten, err := b.writeRecords(taken)
	b.failed.Add(uint64(len(unwritten)))
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, r := range unwritten {
		r.isPersisted = false
	}
	return pending, err
}

// writeRecords stores records in the database. With an error it returns those that were not
// written.
func (b *backlog) writeRecords(records []*record) (unwritten []*record, err error) {
	put := make([]disk.Record, 0, min(len(records), recordsPerWrite))
	for ; len(records) > 0; records, put = records[len(put):], put[:0] {
		for bytes := 0; len(put) < min(len(records), recordsPerWrite) && bytes < bytesPerWrite; {
			r := records[len(put)]
			put, bytes = append(put, r.toDiskRecord()), bytes+len(r.JSON)
		}
		if err := b.db.Write(put, nil); err != nil {
			return records, err
		}
	}
	return nil, nil
}
