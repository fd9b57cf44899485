package coverage

import "github.com/perch/perch/nostr"

// The sizes of the table's parts, including their share of its maps and queue.
const (
	recordBytes = 96
	entryBytes  = 40
	scopeBytes  = 256
)

const (
	// maxUses is how many passes of Trim a busy key outlasts, and so how large a
	// flood of keys that are asked for once.
	maxUses = 8
	// maxExcessBytes is how far the keys that queries wait for may exceed Trim's maxBytes.
	maxExcessBytes = 16 << 20
	// trimBatchSize is how many keys one call of Trim visits.
	trimBatchSize = 1024
)

// Bytes estimates the table's memory.
func (t *Table) Bytes() int64 { return t.bytes }

func (t *Table) intern(f nostr.Filter) *scope {
	name := f.String()
	if s := t.scopes[name]; s != nil {
		return s
	}
	return &scope{filter: f, name: name}
}

func (s *scope) bytes() int64 { return scopeBytes + 2*int64(len(s.name)) }

func (t *Table) retain(s *scope) {
	t.bytes += entryBytes
	if s.refCount++; s.refCount == 1 {
		t.scopes[s.name] = s
		t.bytes += s.bytes()
	}
}

func (t *Table) release(s *scope) {
	t.bytes -= entryBytes
	if s.refCount--; s.refCount == 0 {
		delete(t.scopes, s.name)
		t.bytes -= s.bytes()
	}
}

// Trim drops the least used keys until the table fits maxBytes. It keeps the keys granted at or after
// keepFrom, for which a query may still be waiting. It does bounded work, so call it until it returns true.
func (t *Table) Trim(maxBytes, keepFrom int64) (isDone bool) {
	for range trimBatchSize {
		if t.bytes <= maxBytes || t.keptCount >= len(t.queue) {
			t.keptCount = 0
			return true
		}
		k := t.queue[0]
		t.queue = t.queue[1:]
		switch r := t.records[k]; {
		case len(r.entries) > 0 && r.granted >= keepFrom && t.bytes < maxBytes+maxExcessBytes:
			t.queue = append(t.queue, k)
			t.keptCount++
		case len(r.entries) > 0 && r.uses.Add(-1) >= 0:
			t.queue = append(t.queue, k)
			t.keptCount = 0
		default:
			t.drop(r, func(*entry) bool { return true })
			delete(t.records, k)
			t.bytes -= recordBytes
		}
	}
	return false
}
