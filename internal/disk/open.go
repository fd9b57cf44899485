package disk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
)

// Config selects the data directory to open, and its role.
type Config struct {
	// Dir is the data directory. If it is empty, everything is kept in memory.
	Dir string
	// Role is the required role. If it is empty, any role and identity are accepted, and a new
	// directory is an archive.
	Role Role
	// Identity names a cache's archives and key. A cache whose identity changed starts empty.
	Identity string
	// LoadLimit, unless zero, is the most memory that loading a cache may take. A larger one starts
	// empty.
	LoadLimit int64
	// ReadOnly takes no lock and changes nothing. The directory may be in use: the snapshot is what a
	// crash at that moment would have left.
	ReadOnly bool
	// Log may be nil.
	Log *slog.Logger
}

// contents is a loaded data directory.
type contents struct {
	meta    meta
	table   *table
	lastSeq uint64
}

// Open opens the directory, creating or repairing it as the package documentation describes.
func Open(cfg Config) (*DB, error) {
	return open(cfg, (*os.File).Sync)
}

func open(cfg Config, fsync func(*os.File) error) (*DB, error) {
	if cfg.Role != "" && cfg.Role != RoleArchive && cfg.Role != RoleCache {
		return nil, fmt.Errorf("unknown role %q for a data directory", cfg.Role)
	}
	if cfg.Dir != "" {
		cfg.Dir = filepath.Clean(cfg.Dir)
	}
	log := cmp.Or(cfg.Log, slog.New(slog.DiscardHandler)).With("directory", cfg.Dir)
	db := &DB{dir: directory{path: cfg.Dir, log: log, fsync: fsync}, readOnly: cfg.ReadOnly}

	var (
		loaded contents
		err    error
	)
	switch {
	case cfg.Dir == "":
		loaded, err = newEmptyContents(newMeta(cmp.Or(cfg.Role, RoleArchive), cfg.Identity))
	case cfg.ReadOnly:
		loaded, err = db.dir.snapshot(cfg)
	default:
		if db.lock, err = db.dir.acquireLock(); err != nil {
			break
		}
		if loaded, err = db.dir.load(cfg); err != nil {
			err = errors.Join(err, db.lock.Close())
		}
	}
	if err != nil {
		return nil, fmt.Errorf("data directory %s: %w", cfg.Dir, err)
	}
	db.setContents(loaded)
	if db.lock != nil && db.dir.hasFile(suspectName) {
		db.setFault(errors.New("an fsync failed in an earlier run"))
		if err := db.Compact(context.Background()); err != nil {
			log.Error("the data file must be rewritten after a failed fsync, and accepts no events until then", "error", err)
		}
	}
	return db, nil
}

func newEmptyContents(m meta) (contents, error) {
	t, err := openMemoryTable()
	return contents{meta: m, table: t}, err
}

// load reads a directory whose lock is held.
func (d directory) load(cfg Config) (contents, error) {
	m, err := d.readMeta()
	if err != nil {
		return contents{}, err
	}
	if m == (meta{}) {
		if m, err = d.createMeta(cfg); err != nil {
			return contents{}, err
		}
	}
	if err := m.checkRole(cfg.Role); err != nil {
		return contents{}, err
	}
	if err := d.remove(rewriteName); err != nil {
		return contents{}, err
	}
	if m.isOutdatedBy(cfg) {
		d.log.Warn("the cache's archives or key changed, so it starts empty")
		return d.startEmpty(newMeta(RoleCache, cfg.Identity))
	}

	result, err := d.scanLog(nil)
	if m.Role == RoleCache && err == nil {
		err = d.checkLoadLimit(&result, cfg.LoadLimit)
	}
	switch {
	case errors.Is(err, errTooLarge):
		d.log.Warn("the cache holds more than fits in memory, so it starts empty", "limit_bytes", cfg.LoadLimit)
		return d.startEmpty(m.withNewID())
	case m.Role == RoleCache && err != nil:
		d.log.Warn("the cache's file cannot be read, so it starts empty", "error", err)
		return d.startEmpty(m.withNewID())
	case m.Role == RoleCache && result.isCorrupt():
		d.log.Warn("the cache's file is damaged, so it starts empty", result.getLogAttrs()...)
		return d.startEmpty(m.withNewID())
	case errors.Is(err, fs.ErrNotExist):
		return contents{}, fmt.Errorf("the archive's events are missing; restore %s, or delete %s to start empty: %w", logName, metaName, err)
	case err != nil:
		return contents{}, err
	case result.gaps > 0:
		m = m.withNewID()
		if err := d.repair(m, &result); err != nil {
			return contents{}, fmt.Errorf("repairing %s: %w", logName, err)
		}
	}
	return d.openLog(m, result.lastSeq)
}

// scanLog opens the log and calls scan.
func (d directory) scanLog(visit func(command) error) (scanResult, error) {
	file, err := os.Open(d.getPath(logName))
	if err != nil {
		return scanResult{}, err
	}
	result, err := scan(file, visit)
	return result, errors.Join(err, file.Close())
}

func (d directory) openLog(m meta, lastSeq uint64) (contents, error) {
	t, err := openTable(d.getPath(logName))
	if err != nil {
		return contents{}, err
	}
	// A killed process may have left writes unsynced, and whatever is loaded
	// will be acknowledged as a duplicate.
	if m.Role == RoleArchive {
		if err := errors.Join(d.syncLog(t.file), d.sync()); err != nil {
			return contents{}, errors.Join(err, t.close())
		}
	}
	return contents{meta: m, table: t, lastSeq: lastSeq}, nil
}

// startEmpty discards a cache's log. The old log goes before m is written and
// the new one comes after, so neither is ever seen under the other's metadata.
func (d directory) startEmpty(m meta) (contents, error) {
	if err := errors.Join(d.remove(logName), d.sync()); err != nil {
		return contents{}, err
	}
	if err := d.writeMeta(m); err != nil {
		return contents{}, err
	}
	return d.openLog(m, 0)
}
