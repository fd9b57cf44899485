package cache

import "unsafe"

const shardCount = 256

// hashTable maps hashes, which must be uniform and not 0, to values without
// pointers. Unlike a Go map it shrinks, stays between a third and four fifths
// full, and knows its size, all of which a memory budget needs. It resizes one
// shard at a time, so no insert takes long.
type hashTable[K uint32 | uint64, V any] struct {
	shards [shardCount]shard[K, V]
	bytes  int64
}

// shard probes linearly. The lowest byte of a key picks the shard and the
// highest bits the cell.
type shard[K uint32 | uint64, V any] struct {
	cells []cell[K, V]
	used  int
}

type cell[K uint32 | uint64, V any] struct {
	key   K
	value V
}

func (s *shard[K, V]) getHomeIndex(key K) int {
	top := uint64(key) >> (8*unsafe.Sizeof(key) - 32)
	return int(top * uint64(len(s.cells)) >> 32)
}

func (s *shard[K, V]) getNextIndex(i int) int {
	if i++; i == len(s.cells) {
		return 0
	}
	return i
}

// find returns the index of the cell with key, or of the empty cell where it would be inserted.
func (s *shard[K, V]) find(key K) int {
	i := s.getHomeIndex(key)
	for s.cells[i].key != key && s.cells[i].key != 0 {
		i = s.getNextIndex(i)
	}
	return i
}

// get returns the zero value for a key that is absent.
func (t *hashTable[K, V]) get(key K) (value V) {
	if s := &t.shards[uint8(key)]; s.used > 0 {
		return s.cells[s.find(key)].value
	}
	return value
}

// getOrInsert adds key if it is absent. The pointer is valid until the next change.
func (t *hashTable[K, V]) getOrInsert(key K) *V {
	s := &t.shards[uint8(key)]
	if s.used > 0 {
		if c := &s.cells[s.find(key)]; c.key == key {
			return &c.value
		}
	}
	if s.used++; 5*s.used > 4*len(s.cells) {
		t.resize(s)
	}
	c := &s.cells[s.find(key)]
	c.key = key
	return &c.value
}

// delete removes a key that is present.
func (t *hashTable[K, V]) delete(key K) {
	s := &t.shards[uint8(key)]
	emptyIndex := s.find(key)
	// Backward-shift deletion: move each later cell whose probe sequence includes the empty one.
	for i := s.getNextIndex(emptyIndex); s.cells[i].key != 0; i = s.getNextIndex(i) {
		home := s.getHomeIndex(s.cells[i].key)
		if emptyIndex < i && (home <= emptyIndex || home > i) || emptyIndex > i && home <= emptyIndex && home > i {
			s.cells[emptyIndex], emptyIndex = s.cells[i], i
		}
	}
	s.cells[emptyIndex] = cell[K, V]{}
	if s.used--; 3*s.used < len(s.cells) {
		t.resize(s)
	}
}

func (t *hashTable[K, V]) resize(s *shard[K, V]) {
	old := s.cells
	// append rounds the capacity up to the allocator's size class.
	s.cells = append([]cell[K, V](nil), make([]cell[K, V], (5*s.used+2)/3)...)
	s.cells = s.cells[:cap(s.cells)]
	for _, c := range old {
		if c.key != 0 {
			s.cells[s.find(c.key)] = c
		}
	}
	t.bytes += int64(len(s.cells)-len(old)) * int64(unsafe.Sizeof(cell[K, V]{}))
}
