package disk

import (
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/gofrs/flock"
)

var (
	// ErrLocked means that the directory is open for writing elsewhere.
	ErrLocked = errors.New("in use by another perch process")
	// errWrongRole means that an archive's directory was to be used as a cache, or the reverse.
	errWrongRole = errors.New("wrong role")
	// errNewerFormat means that a later release wrote the directory.
	errNewerFormat = errors.New("written by a newer perch")
	// errForeign means that the directory contains something other than perch's data.
	errForeign = errors.New("not a perch data directory")
	// errReadOnly means that a write was attempted on a snapshot.
	errReadOnly = errors.New("the data directory is open only for reading")
	// ErrClosed means that the directory was used after Close.
	ErrClosed = errors.New("the data directory is closed")
)

// DB is an open data directory. It is safe for concurrent use.
type DB struct {
	dir      directory
	lock     *flock.Flock // nil in memory and when read-only
	readOnly bool

	// Written under mu, and read without waiting for the disk.
	meta     atomic.Pointer[meta]
	lastSeq  atomic.Uint64
	fileSize atomic.Int64

	// The locks are taken in this order.

	compactMu sync.Mutex // one compaction at a time
	// syncMu prevents replacing the table during an fsync, and allows one fsync at a time: of two
	// concurrent calls, the kernel would report a lost write to only one.
	syncMu sync.Mutex

	mu             sync.Mutex
	table          *table   // replaced under syncMu and mu together
	rewrite        *rewrite // the compaction in progress
	fault          error    // why the log cannot be trusted until it is rewritten
	isResetPending bool     // Reset emptied memory but not yet the disk
	closed         bool
}

// setContents replaces the contents of the database with c.
func (db *DB) setContents(c contents) {
	db.table = c.table
	db.meta.Store(&c.meta)
	db.lastSeq.Store(c.lastSeq)
	db.updateFileSize()
}

func (db *DB) updateFileSize() {
	if db.table.file == nil {
		db.fileSize.Store(0)
	} else if info, err := db.table.file.Stat(); err == nil {
		db.fileSize.Store(info.Size())
	}
}

// ID is random. It changes whenever the directory is emptied or loses records, so a
// Seq means the same event for as long as the ID is the same.
func (db *DB) ID() string { return db.meta.Load().ID }

// Role returns the role that the data directory was created with.
func (db *DB) Role() Role { return db.meta.Load().Role }

// LastSeq returns the highest Seq written since the directory last started empty,
// even if that record is gone.
func (db *DB) LastSeq() uint64 { return db.lastSeq.Load() }

// FileSize returns the length of the log; zero in memory and for a snapshot.
func (db *DB) FileSize() int64 { return db.fileSize.Load() }

// Records yields the events in order of Seq. It holds no lock while it yields, so the loop body
// may write to the database.
func (db *DB) Records() iter.Seq[Record] {
	return func(yield func(Record) bool) {
		chunk := make([]entry, 0, chunkEntries)
		for from := ""; ; from = chunk[len(chunk)-1].key + "\x00" {
			chunk = chunk[:0]
			db.mu.Lock()
			db.table.ascend(string(eventKind), from, func(e entry) bool {
				chunk = append(chunk, e)
				return len(chunk) < chunkEntries
			})
			db.mu.Unlock()
			for _, e := range chunk {
				seq, firstSeen, _ := parseEventKey(bytesOf(e.key))
				if !yield(Record{Seq: seq, FirstSeen: firstSeen, JSON: e.value}) {
					return
				}
			}
			if len(chunk) < chunkEntries {
				return
			}
		}
	}
}

// Write stores put and then deletes remove, of which only Seq is used, in one commit without
// fsync. After an error nothing has changed.
func (db *DB) Write(put, remove []Record) error {
	changes := make([]entry, 0, len(put)+len(remove))
	var highest uint64
	for _, r := range put {
		if r.JSON == "" || len(r.JSON) > maxField || strings.Contains(r.JSON, "\n") {
			return fmt.Errorf("record %d is not one line of JSON of at most %d bytes", r.Seq, maxField)
		}
		changes = append(changes, encodeEvent(r))
		highest = max(highest, r.Seq)
	}

	db.mu.Lock()
	defer db.mu.Unlock()
	if len(put) > 0 && db.fault != nil {
		return db.fault
	}
	// A key has more fields than Seq, so a record that is put again may get a different key.
	var replaced []entry
	for _, r := range put {
		if r.Seq <= db.lastSeq.Load() {
			replaced = db.table.appendRemoval(replaced, r.Seq)
		}
	}
	removed := make(map[uint64]bool, len(remove))
	for _, r := range remove {
		removed[r.Seq] = true
		changes = db.table.appendRemoval(changes, r.Seq)
	}
	for i, r := range put {
		if removed[r.Seq] {
			changes = append(changes, entry{key: changes[i].key})
		}
	}
	if err := db.commit(slices.Insert(changes, 0, replaced...)); err != nil {
		return err
	}
	db.lastSeq.Store(max(db.lastSeq.Load(), highest))
	return nil
}

// commit applies changes to the table and to any rewrite of it. The caller holds mu.
func (db *DB) commit(changes []entry) error {
	if err := db.checkWritable(); err != nil {
		return err
	}
	if db.isResetPending {
		return db.fault
	}
	if err := db.table.commit(changes); err != nil {
		if errors.Is(err, errPartialWrite) {
			db.setFault(err)
		}
		return fmt.Errorf("writing to the data directory: %w", err)
	}
	db.updateFileSize()
	if db.rewrite != nil {
		db.rewrite.applyChanges(changes)
	}
	return nil
}

func (db *DB) checkWritable() error {
	switch {
	case db.closed:
		return ErrClosed
	case db.readOnly:
		return errReadOnly
	}
	return nil
}

// setFault records that the log may differ from the table in memory. The caller holds mu.
func (db *DB) setFault(cause error) {
	db.fault = fmt.Errorf("the data file accepts no events until it has been rewritten: %w", cause)
}

// Sync makes all earlier writes durable, without blocking other writes. After a failure it keeps
// failing, and NeedsCompaction is true, until Compact succeeds.
func (db *DB) Sync() error {
	db.syncMu.Lock()
	defer db.syncMu.Unlock()
	db.mu.Lock()
	file, err := db.table.file, db.fault
	if db.closed {
		err = ErrClosed
	}
	db.mu.Unlock()
	if err != nil || file == nil {
		return err
	}
	if err := db.dir.syncLog(file); err != nil {
		db.mu.Lock()
		defer db.mu.Unlock()
		db.setFault(err)
		return db.fault
	}
	return nil
}

// Close stops any compaction, syncs, and releases the directory. A second call does nothing.
func (db *DB) Close() error {
	db.mu.Lock()
	wasClosed := db.closed
	db.closed = true
	db.mu.Unlock()
	if wasClosed {
		return nil
	}

	db.compactMu.Lock()
	defer db.compactMu.Unlock()
	db.syncMu.Lock()
	defer db.syncMu.Unlock()
	err := db.fault
	if db.table.file != nil {
		err = errors.Join(err, db.dir.syncLog(db.table.file))
	}
	err = errors.Join(err, db.table.close())
	if db.lock != nil {
		err = errors.Join(err, db.lock.Close())
	}
	return err
}
