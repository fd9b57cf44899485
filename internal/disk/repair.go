package disk

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
)

// createMeta writes the metadata of a directory that has none that is readable: a new one, or one
// that lost it.
func (d directory) createMeta(cfg Config) (meta, error) {
	result, err := d.scanLog(nil)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return meta{}, err
	}
	if err := checkLogWithoutMeta(cfg.Role, &result); err != nil {
		return meta{}, err
	}
	if unreadable, err := os.ReadFile(d.getPath(metaName)); err == nil {
		copyPath, err := d.saveCopy(metaName+".damaged", bytes.NewReader(unreadable))
		if err != nil {
			return meta{}, err
		}
		d.log.Warn("the directory's metadata is damaged and is replaced", "copy", copyPath)
	}
	if result.size > 0 {
		d.log.Error("the directory's metadata is lost, so it is taken for an archive; if it was a cache, it lacks events",
			"file", metaName, "intact_records", result.commands)
	}
	// The log comes first, so that metadata without one always means loss.
	file, err := os.OpenFile(d.getPath(logName), os.O_CREATE|os.O_WRONLY, fileMode)
	if err != nil {
		return meta{}, err
	}
	if err := errors.Join(file.Close(), d.sync()); err != nil {
		return meta{}, err
	}
	m := newMeta(cmp.Or(cfg.Role, RoleArchive), cfg.Identity)
	return m, d.writeMeta(m)
}

// checkLogWithoutMeta fails if a log without metadata may not be opened in the requested role.
func checkLogWithoutMeta(requested Role, result *scanResult) error {
	switch {
	case result.size == 0:
		return nil
	case result.commands == 0:
		return fmt.Errorf("%w: %s is missing or damaged and nothing in %s is readable; move these files away, or use another directory",
			errForeign, metaName, logName)
	case requested == RoleCache:
		return fmt.Errorf("%w: %s is missing or damaged, so %s may be an archive's only copy; "+
			"delete the directory if it was a cache, or start without --archive to recover it", errWrongRole, metaName, logName)
	}
	return nil
}

// repair leaves only intact commands in the log. The new ID in m is recorded
// first, so that a crash cannot leave a shorter history under the old one.
func (d directory) repair(m meta, result *scanResult) error {
	if err := d.writeMeta(m); err != nil {
		return err
	}
	file, err := os.OpenFile(d.getPath(logName), os.O_RDWR, fileMode)
	if err != nil {
		return err
	}
	if result.torn {
		err = d.truncateTail(file, m.Role, result)
	} else {
		err = d.copyIntactCommands(file, result)
	}
	return errors.Join(err, file.Close())
}

func (d directory) truncateTail(file *os.File, role Role, result *scanResult) error {
	details := result.getLogAttrs()
	if role == RoleArchive && result.nonZeroEnd > result.intactEnd {
		copyPath, err := d.saveCopy(logName+".tail", io.NewSectionReader(file, result.intactEnd, result.gapBytes))
		if err != nil {
			return err
		}
		details = append(details, "copy", copyPath)
	}
	d.log.Warn("the data file ends in an incomplete write, which is truncated", details...)
	if err := file.Truncate(result.intactEnd); err != nil {
		return err
	}
	return d.syncLog(file)
}

func (d directory) copyIntactCommands(damaged *os.File, result *scanResult) error {
	// Checked beforehand, or a node that is restarted in a loop would fill the volume with copies.
	if err := d.checkFreeSpace(2 * result.size); err != nil {
		return err
	}
	copyPath, err := d.saveCopy(logName+".damaged", io.NewSectionReader(damaged, 0, result.size))
	if err != nil {
		return err
	}
	d.log.Error("the archive's file is damaged: the records in the unreadable bytes are lost, and all others are kept",
		append(result.getLogAttrs(), "copy", copyPath)...)

	newFile, err := os.OpenFile(d.getPath(rewriteName), os.O_CREATE|os.O_EXCL|os.O_WRONLY, fileMode)
	if err != nil {
		return err
	}
	out := bufio.NewWriterSize(newFile, scanBuffer)
	_, err = scan(damaged, func(c command) error {
		_, err := out.Write(c.raw)
		return err
	})
	if err = errors.Join(err, out.Flush(), d.fsync(newFile), newFile.Close()); err != nil {
		return errors.Join(err, d.remove(rewriteName))
	}
	return os.Rename(d.getPath(rewriteName), d.getPath(logName))
}
