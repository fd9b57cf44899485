package nostr

import (
	"cmp"
	"encoding/binary"
	"slices"
)

// maxComparisonSortLength is the length up to which a comparison sort alone is fastest.
const maxComparisonSortLength = 24

func sortedSet[T cmp.Ordered](values []T) []T {
	slices.Sort(values)
	return slices.Compact(values)
}

func sortedHashes[T ~[32]byte](values []T) []T {
	if len(values) <= maxComparisonSortLength {
		slices.SortFunc(values, compareHashes)
		return slices.Compact(values)
	}
	// Hashes are spread evenly, so grouping them by first byte leaves little to compare.
	var next, end [256]int32
	for i := range values {
		end[values[i][0]]++
	}
	for group := 1; group < len(end); group++ {
		next[group] = end[group-1]
		end[group] += next[group]
	}
	start := int32(0)
	for group := range end {
		for next[group] < end[group] {
			from := next[group]
			to := &next[values[from][0]]
			values[from], values[*to] = values[*to], values[from]
			*to++
		}
		if end[group]-start > 1 {
			slices.SortFunc(values[start:end[group]], compareHashes)
		}
		start = end[group]
	}
	return slices.Compact(values)
}

func compareHashes[T ~[32]byte](a, b T) int {
	if x, y := binary.BigEndian.Uint64(a[:8]), binary.BigEndian.Uint64(b[:8]); x != y {
		return cmp.Compare(x, y)
	}
	return ID(a).Compare(ID(b))
}

func hasHash[T ~[32]byte](sorted []T, value T) bool {
	_, found := slices.BinarySearchFunc(sorted, value, compareHashes)
	return found
}
