package disk

import "errors"

// recordOverhead is about what a loaded event takes besides its JSON, with its indexes.
const recordOverhead = 350

var errTooLarge = errors.New("it holds more than fits in memory")

// checkLoadLimit fails if loading the log would at any point take more than limit bytes. BuntDB
// loads the whole log before anything can be evicted.
func (d directory) checkLoadLimit(result *scanResult, limit int64) error {
	if limit == 0 || result.size+int64(result.commands)*recordOverhead <= limit {
		return nil
	}
	var loadedBytes int64
	sizes := map[uint64]int64{}
	_, err := d.scanLog(func(c command) error {
		if c.key[0] != eventKind {
			return nil
		}
		loadedBytes -= sizes[c.seq]
		if delete(sizes, c.seq); len(c.value) > 0 {
			sizes[c.seq] = int64(len(c.value)) + recordOverhead
		}
		if loadedBytes += sizes[c.seq]; loadedBytes > limit {
			return errTooLarge
		}
		return nil
	})
	return err
}
