package disk

import (
	"errors"
	"fmt"
)

// Reset empties a cache and gives it a new identity and ID. After an I/O error the database still
// reads as empty, but refuses writes until a later Reset or Compact succeeds.
func (db *DB) Reset(identity string) error {
	db.syncMu.Lock()
	defer db.syncMu.Unlock()
	db.mu.Lock()
	defer db.mu.Unlock()
	if err := db.checkWritable(); err != nil {
		return err
	}
	if db.Role() != RoleCache {
		return fmt.Errorf("%w: an archive's directory is never emptied", errWrongRole)
	}
	empty, err := newEmptyContents(newMeta(RoleCache, identity))
	if err != nil {
		return err
	}
	if db.rewrite != nil {
		db.rewrite.err = errCompactionReset
	}
	db.closeObsolete(db.table)
	db.setContents(empty)
	db.isResetPending = db.dir.path != ""
	return db.finishReset()
}

// finishReset empties the files if isResetPending is set. The caller holds syncMu and mu.
func (db *DB) finishReset() error {
	if !db.isResetPending {
		return nil
	}
	empty, err := db.dir.startEmpty(*db.meta.Load())
	if err != nil {
		db.setFault(err)
		return db.fault
	}
	db.closeObsolete(db.table)
	db.setContents(empty)
	db.isResetPending, db.fault = false, nil
	return nil
}

// errCompactionReset ends a compaction of contents that Reset has discarded.
var errCompactionReset = errors.New("the directory was emptied")

// closeObsolete closes a table whose log is obsolete.
func (db *DB) closeObsolete(t *table) {
	if err := t.close(); err != nil {
		db.dir.log.Warn("cannot close a discarded data file", "error", err)
	}
}
