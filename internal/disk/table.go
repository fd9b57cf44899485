package disk

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/tidwall/buntdb"
)

const (
	// A chunk bounds how long an iteration over the table blocks writers.
	chunkEntries = 1024
	chunkBytes   = 1 << 20
)

var errPartialWrite = errors.New("a failed write could not be rolled back")

// table is one BuntDB database with its log, if it has one.
type table struct {
	db *buntdb.DB
	// file is a second descriptor of the log, because BuntDB ignores the errors of fsync. Nil in
	// memory.
	file *os.File
	// liveBytes is the size that the log would have after compaction.
	liveBytes int64
}

func openMemoryTable() (*table, error) {
	db, err := buntdb.Open(":memory:")
	return &table{db: db}, err
}

// openTable loads the log at path, which must be intact, or creates it.
func openTable(path string) (*table, error) {
	// Opened first so that it is not BuntDB that creates the file, readable by all.
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, fileMode)
	if err != nil {
		return nil, err
	}
	db, err := buntdb.Open(path)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	t := &table{db: db, file: file}
	err = errors.Join(
		db.SetConfig(buntdb.Config{SyncPolicy: buntdb.Never, AutoShrinkDisabled: true}),
		file.Chmod(fileMode),
		db.View(func(tx *buntdb.Tx) error {
			return tx.Ascend("", func(key, value string) bool {
				t.liveBytes += entry{key, value}.getLogSize()
				return true
			})
		}),
	)
	if err != nil {
		return nil, errors.Join(err, t.close())
	}
	return t, nil
}

// getLogSize is the length of the command that sets e; zero for a deletion.
func (e entry) getLogSize() int64 {
	if e.isDeletion() {
		return 0
	}
	return int64(len(setHeader) + getFieldSize(e.key) + getFieldSize(e.value))
}

func getFieldSize(field string) int {
	var digits [20]byte
	return len("$\r\n\r\n") + len(strconv.AppendInt(digits[:0], int64(len(field)), 10)) + len(field)
}

// commit applies all of the changes or none.
func (t *table) commit(changes []entry) (err error) {
	tx, err := t.db.Begin(true)
	if err != nil {
		return err
	}
	defer func() {
		// BuntDB panics, with its lock held, if it cannot truncate after a partial write.
		if cause := recover(); cause != nil {
			err = errors.Join(fmt.Errorf("%w: %v", errPartialWrite, cause), tx.Rollback())
		}
	}()
	var growth int64
	for _, change := range changes {
		var previous string
		if change.isDeletion() {
			previous, err = tx.Delete(change.key)
		} else {
			previous, _, err = tx.Set(change.key, change.value, nil)
		}
		if err != nil && !errors.Is(err, buntdb.ErrNotFound) {
			return errors.Join(err, tx.Rollback())
		}
		growth += change.getLogSize() - entry{change.key, previous}.getLogSize()
	}
	if err := tx.Commit(); err != nil {
		return err
	}
	t.liveBytes += growth
	return nil
}

// The reads below ignore BuntDB's error: it is either "not found" or "closed", and both mean that
// there is no value.

func (t *table) get(key string) (value string, found bool) {
	err := t.db.View(func(tx *buntdb.Tx) (err error) {
		value, err = tx.Get(key)
		return err
	})
	return value, err == nil
}

// ascend visits in order the entries that have the prefix and are not below from.
func (t *table) ascend(prefix, from string, visit func(entry) bool) {
	_ = t.db.View(func(tx *buntdb.Tx) error {
		return tx.AscendGreaterOrEqual("", max(prefix, from), func(key, value string) bool {
			return strings.HasPrefix(key, prefix) && visit(entry{key, value})
		})
	})
}

// appendChunkBelow appends the chunk of entries that comes just before the given key, highest
// first.
func (t *table) appendChunkBelow(dst []entry, limit string) ([]entry, error) {
	size := 0
	err := t.db.View(func(tx *buntdb.Tx) error {
		return tx.DescendLessOrEqual("", limit, func(key, value string) bool {
			if key != limit {
				dst = append(dst, entry{key, value})
				size += len(value)
			}
			return len(dst) < chunkEntries && size < chunkBytes
		})
	})
	return dst, err
}

// appendRemoval appends the deletion of the event at seq, if there is one.
func (t *table) appendRemoval(changes []entry, seq uint64) []entry {
	t.ascend(string(encodeSeqPrefix(seq)), "", func(e entry) bool {
		changes = append(changes, entry{key: e.key})
		return true
	})
	return changes
}

func (t *table) close() error {
	err := t.db.Close()
	if t.file != nil {
		err = errors.Join(err, t.file.Close())
	}
	return err
}
