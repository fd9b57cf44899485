package generate

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"slices"

	"pgregory.net/rapid"

	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/nostr"
)

// SetPair is the two sets of a reconciliation, and their differences.
type SetPair struct {
	Local, Remote []negentropy.Item
	Have, Need    []nostr.ID
}

// NewSetPair spreads items over a range of seconds. Every id starts with prefixLength zero bytes.
func NewSetPair(seed uint64, shared, have, need, seconds, prefixLength int) (p SetPair) {
	random := rand.New(rand.NewPCG(seed, 0))
	for i := range shared + have + need {
		item := negentropy.Item{CreatedAt: 1_700_000_000 + int64(random.IntN(seconds)), ID: sha256.Sum256(fmt.Append(nil, seed, i))}
		clear(item.ID[:prefixLength])
		switch {
		case i < have:
			p.Local, p.Have = append(p.Local, item), append(p.Have, item.ID)
		case i < have+need:
			p.Remote, p.Need = append(p.Remote, item), append(p.Need, item.ID)
		default:
			p.Local, p.Remote = append(p.Local, item), append(p.Remote, item)
		}
	}
	return p
}

// DrawSetPair draws set sizes around the protocol's thresholds.
func DrawSetPair(t *rapid.T, maxPrefixLength int) SetPair {
	size := rapid.SampledFrom([]int{0, 1, 31, 32, 33, 200, 1500})
	return NewSetPair(rapid.Uint64().Draw(t, "seed"), size.Draw(t, "shared"), size.Draw(t, "have"), size.Draw(t, "need"),
		rapid.SampledFrom([]int{1, 20, 1 << 30}).Draw(t, "seconds"), rapid.IntRange(0, maxPrefixLength).Draw(t, "prefix"))
}

// ExpectDifferences asserts that a reconciliation succeeded and found p.Have and p.Need.
func (p SetPair) ExpectDifferences(t rapid.TB, have, need []nostr.ID, err error) {
	t.Helper()
	if err != nil || !slices.Equal(SortIDs(have), SortIDs(p.Have)) || !slices.Equal(SortIDs(need), SortIDs(p.Need)) {
		t.Fatalf("have %d and need %d, expected %d and %d; error %v", len(have), len(need), len(p.Have), len(p.Need), err)
	}
}

// SortIDs returns a sorted copy of ids.
func SortIDs(ids []nostr.ID) []nostr.ID {
	return slices.SortedFunc(slices.Values(ids), nostr.ID.Compare)
}
