package cache

import (
	"math"
	"strconv"

	"github.com/perch/perch/varint"
)

// Access statistics are saved periodically, as one state value for each page of sequence numbers.
// A value has four varints for each event that was read or requested: its offset in the page,
// lastAccessed, accesses and decayedAccesses.
const (
	accessPrefix     = "store.accesses."
	accessPageLength = 4096
)

func formatAccessKey(page uint64) string { return accessPrefix + strconv.FormatUint(page, 10) }

// saveAccesses writes the pages whose statistics have changed.
func (s *Store) saveAccesses() error {
	pages := map[uint64][]byte{}
	s.scan(0, math.MaxInt, func(r *record) {
		decayedAccesses := r.decayedAccesses.Load()
		if accesses := r.accesses.Load(); accesses > 0 || r.isRequested {
			page := pages[r.seq/accessPageLength]
			for _, field := range [...]uint32{uint32(r.seq % accessPageLength), r.lastAccessed.Load(), accesses, decayedAccesses} {
				page = varint.Append(page, uint64(field))
			}
			pages[r.seq/accessPageLength] = page
		}
	})
	current := make(map[string]bool, len(pages))
	for page, value := range pages {
		key := formatAccessKey(page)
		current[key] = true
		if saved, _ := s.db.State(key); saved != string(value) {
			if err := s.db.SetState(key, string(value)); err != nil {
				return err
			}
		}
	}
	for _, key := range s.db.StateKeys(accessPrefix) {
		if !current[key] {
			if err := s.db.DeleteState(key); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *Store) loadAccesses() {
	var saved map[uint32][4]uint32
	page := uint64(math.MaxUint64)
	for p := range s.contents.bySeq.After(0) {
		r := s.contents.records.get(p.Slot)
		if r.seq/accessPageLength != page {
			page = r.seq / accessPageLength
			value, _ := s.db.State(formatAccessKey(page))
			saved = decodeAccesses([]byte(value))
		}
		if fields, ok := saved[uint32(r.seq%accessPageLength)]; ok {
			r.lastAccessed.Store(fields[1])
			r.accesses.Store(fields[2])
			r.decayedAccesses.Store(fields[3])
			r.isRequested = true
		}
	}
}

// decodeAccesses returns each event's fields by its offset in the page.
func decodeAccesses(value []byte) map[uint32][4]uint32 {
	saved := map[uint32][4]uint32{}
	for {
		var fields [4]uint32
		for i := range fields {
			field, n, err := varint.Decode(value)
			if err != nil {
				return saved
			}
			fields[i], value = uint32(field), value[n:]
		}
		saved[fields[0]] = fields
	}
}
