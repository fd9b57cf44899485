package disk

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/gofrs/flock"
	"golang.org/x/sys/unix"
)

const (
	filePrefix  = "perch."
	metaName    = filePrefix + "json"
	logName     = filePrefix + "db"
	lockName    = filePrefix + "lock"
	rewriteName = logName + ".new"
	suspectName = logName + ".suspect"

	directoryMode = 0o700
	fileMode      = 0o600
)

// directory performs the file operations of a data directory.
type directory struct {
	path  string
	log   *slog.Logger
	fsync func(*os.File) error
}

func (d directory) getPath(name string) string { return filepath.Join(d.path, name) }

// acquireLock creates the directory if necessary, restricts its permissions and locks it.
func (d directory) acquireLock() (*flock.Flock, error) {
	if err := d.create(); err != nil {
		return nil, err
	}
	if err := d.checkForeignFiles(); err != nil {
		return nil, err
	}
	lock := flock.New(d.getPath(lockName), flock.SetPermissions(fileMode))
	locked, err := lock.TryLock()
	if err != nil {
		return nil, err
	}
	if !locked {
		return nil, fmt.Errorf("%w; stop that process, or use another directory", ErrLocked)
	}
	// A mounted volume may belong to another user. The files are private in any case.
	if err := os.Chmod(d.path, directoryMode); err != nil {
		d.log.Warn("cannot make the data directory private", "error", err)
	}
	return lock, nil
}

// create makes the directory and any missing parents, durably.
func (d directory) create() error {
	if _, err := os.Stat(d.path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	parent := d
	parent.path = filepath.Dir(d.path)
	if err := parent.create(); err != nil {
		return err
	}
	if err := os.MkdirAll(d.path, directoryMode); err != nil {
		return err
	}
	return parent.sync()
}

// checkForeignFiles fails if the directory has unrelated files. Hidden files and lost+found do not
// count.
func (d directory) checkForeignFiles() error {
	files, err := os.ReadDir(d.path)
	if err != nil {
		return err
	}
	if m, err := d.readMeta(); err != nil || m != (meta{}) || d.hasFile(logName) {
		return err
	}
	for _, file := range files {
		name := file.Name()
		isIgnored := strings.HasPrefix(name, filePrefix) || strings.HasPrefix(name, ".") || name == "lost+found"
		if !isIgnored || name == metaName {
			return fmt.Errorf("%w: it holds %q; use an empty or new directory", errForeign, name)
		}
	}
	return nil
}

// sync makes the directory's list of files durable.
func (d directory) sync() error {
	dir, err := os.Open(d.path)
	if err != nil {
		return err
	}
	return errors.Join(d.fsync(dir), dir.Close())
}

// syncLog makes the log durable. After a failure the kernel may keep serving pages that it never
// wrote, to the next process too, so it creates the marker file suspectName.
func (d directory) syncLog(file *os.File) error {
	if err := d.fsync(file); err != nil {
		return errors.Join(err, os.WriteFile(d.getPath(suspectName), nil, fileMode))
	}
	return nil
}

func (d directory) hasFile(name string) bool {
	_, err := os.Lstat(d.getPath(name))
	return err == nil
}

func (d directory) remove(name string) error {
	if err := os.Remove(d.getPath(name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// saveCopy saves content durably in a new file whose name starts with prefix, and returns its path.
func (d directory) saveCopy(prefix string, content io.Reader) (string, error) {
	file, err := os.CreateTemp(d.path, prefix+"-"+time.Now().UTC().Format("20060102T150405Z")+"-*")
	if err != nil {
		return "", err
	}
	_, err = io.Copy(file, content)
	if err = errors.Join(err, d.fsync(file), file.Close(), d.sync()); err != nil {
		return "", errors.Join(fmt.Errorf("keeping a copy of damaged data: %w", err), os.Remove(file.Name()))
	}
	return file.Name(), nil
}

// checkFreeSpace fails if the volume has less than size bytes free.
func (d directory) checkFreeSpace(size int64) error {
	var volume unix.Statfs_t
	if err := unix.Statfs(d.path, &volume); err != nil {
		return err
	}
	// Some virtual file systems report no size at all.
	if free := volume.Bavail * uint64(volume.Bsize); volume.Blocks > 0 && free < uint64(size) {
		return fmt.Errorf("%w: %s are needed and %s are free", unix.ENOSPC, humanize.IBytes(uint64(size)), humanize.IBytes(free))
	}
	return nil
}
