package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// snapshotAttempts bounds the retries for a cache that is emptied while it is being read.
const snapshotAttempts = 10

// snapshot reads a directory that another process may be writing. That process only
// appends to the log or replaces it whole, so one descriptor shows one history.
func (d directory) snapshot(cfg Config) (contents, error) {
	for range snapshotAttempts {
		before, err := d.readMeta()
		if err != nil {
			return contents{}, err
		}
		loaded, err := d.readLog(cfg, before)
		if err != nil {
			return contents{}, err
		}
		if after, err := d.readMeta(); err == nil && after == before {
			return loaded, nil
		}
		if err := loaded.table.close(); err != nil {
			return contents{}, err
		}
	}
	return contents{}, fmt.Errorf("it was reset during each of %d attempts to read it; try again", snapshotAttempts)
}

// readLog copies the log into memory. The directory's metadata m is zero if it was unreadable.
func (d directory) readLog(cfg Config, m meta) (contents, error) {
	hasMeta := m != meta{}
	if !hasMeta {
		m = newMeta(RoleArchive, "")
	} else if err := m.checkRole(cfg.Role); err != nil {
		return contents{}, err
	}
	file, err := os.Open(d.getPath(logName))
	if errors.Is(err, fs.ErrNotExist) && m.Role == RoleCache {
		return newEmptyContents(m)
	}
	if err != nil {
		return contents{}, fmt.Errorf("no events to read: %w", err)
	}
	defer file.Close()
	if hasMeta && m.isOutdatedBy(cfg) {
		return newEmptyContents(m.withNewID())
	}

	t, err := openMemoryTable()
	if err != nil {
		return contents{}, err
	}
	// One pass, as the bytes of a write that fails may change between two.
	changes := make([]entry, 0, chunkEntries)
	result, err := scan(file, func(c command) error {
		if changes = append(changes, entry{string(c.key), string(c.value)}); len(changes) < chunkEntries {
			return nil
		}
		full := changes
		changes = changes[:0]
		return t.commit(full)
	})
	if err == nil && !hasMeta {
		err = checkLogWithoutMeta(cfg.Role, &result)
	}
	if err = errors.Join(err, t.commit(changes)); err != nil {
		return contents{}, errors.Join(err, t.close())
	}
	if result.isCorrupt() {
		d.log.Error("the data file is damaged: the records in the unreadable bytes are left out", result.getLogAttrs()...)
	}
	return contents{meta: m, table: t, lastSeq: result.lastSeq}, nil
}
