package disk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
)

const (
	// minGarbage prevents frequent rewrites of a small log.
	minGarbage = 4 << 20
	// aboveAllKeys sorts after every key.
	aboveAllKeys = "\xff"
)

// rewrite is a new table that is being filled to replace the current one. Keys are copied in
// descending order, so new events cannot prolong the copy. Its fields are guarded by DB.mu.
type rewrite struct {
	table  *table
	copied string // every key from this one up is the same in both tables
	err    error  // set once they may differ
}

// applyChanges applies the changes to keys that have been copied already. A failure ends the
// compaction, and is not reported to the writer.
func (r *rewrite) applyChanges(changes []entry) {
	if r.err != nil {
		return
	}
	var applicable []entry
	for _, change := range changes {
		if change.key >= r.copied {
			applicable = append(applicable, change)
		}
	}
	r.err = r.table.commit(applicable)
}

// NeedsCompaction reports whether most of the log is garbage, or the log has to
// be rewritten after a failure.
func (db *DB) NeedsCompaction() bool {
	db.mu.Lock()
	defer db.mu.Unlock()
	garbage := db.fileSize.Load() - db.table.liveBytes
	return !db.closed && (db.fault != nil || garbage > max(minGarbage, db.table.liveBytes))
}

// Compact rewrites the log with only the live entries, concurrently with writes. It needs that
// much free disk space. The old log stays complete until the new one is durable, so neither a
// failure nor a crash loses anything.
func (db *DB) Compact(ctx context.Context) error {
	db.compactMu.Lock()
	defer db.compactMu.Unlock()
	r, err := db.beginRewrite()
	if r != nil {
		err = errors.Join(db.runRewrite(ctx, r), db.endRewrite(r))
	}
	if err != nil && !errors.Is(err, errCompactionReset) {
		return fmt.Errorf("compacting the data directory: %w", err)
	}
	return nil
}

// beginRewrite returns nil if there is nothing to rewrite.
func (db *DB) beginRewrite() (*rewrite, error) {
	db.syncMu.Lock()
	defer db.syncMu.Unlock()
	db.mu.Lock()
	defer db.mu.Unlock()
	if err := db.checkWritable(); err != nil {
		return nil, err
	}
	if db.table.file == nil {
		return nil, db.finishReset()
	}
	// An attempt that cannot finish would use up the space that writers need.
	if err := errors.Join(db.dir.remove(rewriteName), db.dir.checkFreeSpace(db.table.liveBytes)); err != nil {
		return nil, err
	}
	newTable, err := openTable(db.dir.getPath(rewriteName))
	if err != nil {
		return nil, err
	}
	db.rewrite = &rewrite{table: newTable, copied: aboveAllKeys}
	return db.rewrite, nil
}

func (db *DB) runRewrite(ctx context.Context, r *rewrite) error {
	buffer := make([]entry, 0, chunkEntries)
	for done := false; !done; {
		err := ctx.Err()
		if err == nil {
			done, err = db.copyChunk(r, buffer)
		}
		if err != nil {
			return err
		}
	}
	// Most of the file is synced concurrently with writes, which wait only for the remainder.
	if err := db.dir.fsync(r.table.file); err != nil {
		return err
	}
	return db.installRewrite(r)
}

func (db *DB) copyChunk(r *rewrite, buffer []entry) (done bool, err error) {
	db.mu.Lock()
	defer db.mu.Unlock()
	if err := cmp.Or(db.checkWritable(), r.err); err != nil {
		return false, err
	}
	chunk, err := db.table.appendChunkBelow(buffer, r.copied)
	if err != nil {
		return false, err
	}
	if len(chunk) == 0 {
		r.copied = ""
		return true, nil
	}
	r.copied = chunk[len(chunk)-1].key
	// install writes a newer mark.
	r.err = r.table.commit(slices.DeleteFunc(chunk, func(e entry) bool { return e.key[0] == markKind }))
	return false, r.err
}

// installRewrite swaps the finished table for the current one, which it leaves in r.
func (db *DB) installRewrite(r *rewrite) error {
	db.syncMu.Lock()
	defer db.syncMu.Unlock()
	db.mu.Lock()
	defer db.mu.Unlock()
	if err := cmp.Or(db.checkWritable(), r.err); err != nil {
		return err
	}
	if err := r.table.commit([]entry{encodeMark(db.lastSeq.Load())}); err != nil {
		return err
	}
	if err := db.dir.fsync(r.table.file); err != nil {
		return err
	}
	if err := os.Rename(db.dir.getPath(rewriteName), db.dir.getPath(logName)); err != nil {
		return err
	}
	db.table, r.table = r.table, db.table
	db.rewrite, db.fault = nil, nil
	db.updateFileSize()
	// Until the rename is durable, a crash could bring back the old log without later writes.
	if err := db.dir.sync(); err != nil {
		db.setFault(err)
		return err
	}
	return db.dir.remove(suspectName)
}

// endRewrite closes the table that is not in use. Closing syncs, so no lock is held for it.
func (db *DB) endRewrite(r *rewrite) error {
	db.mu.Lock()
	db.rewrite = nil
	db.mu.Unlock()
	db.closeObsolete(r.table)
	return db.dir.remove(rewriteName)
}
