package coverage

import "github.com/perch/perch/nostr"

// MarkReplaced records that the event has replaced another, so a concurrent scan may have seen neither.
func (t *Table) MarkReplaced(e *nostr.Event) {
	version := t.version.Add(1)
	for r := range t.iterateRecords(e) {
		r.version = version
	}
}

// HasChangedSince reports whether a key of the filter has had a Grant or MarkReplaced after
// that version. If not, a range that is covered now has been covered ever since,
// so a scan that began at that version without any lock saw all of its events.
func (t *Table) HasChangedSince(f *nostr.Filter, version uint64) bool {
	if t.version.Load() == version {
		return false
	}
	hasChanged := func(d Dimension) bool {
		for i := range d.Len(f) {
			if r := t.records[t.getKey(f, d, i)]; r != nil && r.version > version {
				return true
			}
		}
		return false
	}
	if f.IDs != nil { // no other key covers an id
		return hasChanged(IDs)
	}
	for i := range f.Tags {
		if hasChanged(Dimension(i)) {
			return true
		}
	}
	return hasChanged(Everything) || hasChanged(Authors)
}
