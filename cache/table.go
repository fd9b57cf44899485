package cache

const pageSize = 256

// table assigns indexes from 1 and reuses them, which keeps them short as varints. It grows by
// pages, so growing never copies the items.
type table[T any] struct {
	pages []*[pageSize]T
	last  uint32
	free  []uint32
}

func (t *table[T]) getPointer(index uint32) *T { return &t.pages[index/pageSize][index%pageSize] }

func (t *table[T]) getLength() int { return int(t.last) - len(t.free) }

func (t *table[T]) add(item T) (index uint32) {
	if freeCount := len(t.free); freeCount > 0 {
		index, t.free = t.free[freeCount-1], t.free[:freeCount-1]
	} else {
		t.last++
		if index = t.last; int(index/pageSize) == len(t.pages) {
			t.pages = append(t.pages, new([pageSize]T))
		}
	}
	*t.getPointer(index) = item
	return index
}

func (t *table[T]) remove(index uint32) (item T) {
	item, *t.getPointer(index) = *t.getPointer(index), item
	t.free = append(t.free, index)
	return item
}
