// Package verify checks events' BIP-340 signatures in batches, for a fraction of what it costs to
// check each. btcec verifies small batches, and the candidates that remain of a batch that fails.
package verify

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/consensys/gnark-crypto/ecc/secp256k1"
	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/perch/perch/nostr"
)

const (
	minBatch      = 3    // fewer signatures are faster one by one
	maxBatch      = 2048 // bounds the working memory; more would gain little
	cachedAuthors = 8192 // about 2 MB when full

	// Sums are wasted on a stream of bad signatures. So after a batch of which over one in
	// fallbackDivisor was bad, signatures are checked singly until recoveryRunLength in a row are good.
	fallbackDivisor   = 8
	recoveryRunLength = 16
)

// Verifier checks signatures on its caller's goroutine. It is safe for concurrent use.
type Verifier struct {
	points       *lru.Cache[nostr.PubKey, secp256k1.G1Affine] // saves a square root per known author
	batches      sync.Pool
	isInFallback atomic.Bool
}

// New returns a Verifier with an empty author cache.
func New() *Verifier {
	points, _ := lru.New[nostr.PubKey, secp256k1.G1Affine](cachedAuthors) // fails only for a size below 1
	return &Verifier{
		points:  points,
		batches: sync.Pool{New: func() any { return &batch{authorIndex: map[nostr.PubKey]int{}} }},
	}
}

// Batch reports, for each event, whether its author signed its id.
func (v *Verifier) Batch(events []*nostr.Event) (valid []bool) {
	valid = make([]bool, len(events))
	b := v.batches.Get().(*batch)
	defer v.batches.Put(b)
	rest := valid
	for part := range slices.Chunk(events, maxBatch) {
		b.events, b.valid, rest = part, rest[:len(part)], rest[len(part):]
		v.check(b)
		v.isInFallback.Store(countInvalid(b.valid)*fallbackDivisor > len(part))
	}
	b.events = nil // or the pool would retain them
	return valid
}

func countInvalid(valid []bool) (n int) {
	for _, ok := range valid {
		if !ok {
			n++
		}
	}
	return n
}

// check sets b.valid for each of b.events that is valid.
func (v *Verifier) check(b *batch) {
	next, isInFallback := 0, v.isInFallback.Load()
	for run := 0; len(b.events)-next < minBatch || (isInFallback && run < recoveryRunLength); next++ {
		if next == len(b.events) {
			return
		}
		if run++; !b.verifySingle(next) {
			run = 0
		}
	}
	b.equations, b.authors = b.equations[:0], b.authors[:0]
	clear(b.authorIndex)
	for i := next; i < len(b.events); i++ {
		author, ok := v.addAuthor(b, b.events[i].PubKey)
		if q := (equation{event: i, author: author}); ok && q.set(b.events[i]) {
			b.equations = append(b.equations, q)
		}
	}
	b.credit = 2*sumFixedCost + startingCredit*float64(len(b.equations))
	b.search(b.equations, b.sum(b.equations))
}

// addAuthor returns the key's index among the batch's authors, or false if the key is no point.
func (v *Verifier) addAuthor(b *batch, key nostr.PubKey) (index int, ok bool) {
	if index, ok = b.authorIndex[key]; ok {
		return index, true
	}
	point, ok := v.points.Get(key)
	if !ok {
		if point, ok = liftX(key[:]); !ok {
			return 0, false
		}
		v.points.Add(key, point)
	}
	index = len(b.authors)
	b.authorIndex[key] = index
	b.authors = append(b.authors, author{point: point})
	return index, true
}
