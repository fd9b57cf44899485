package verify

import (
	"github.com/consensys/gnark-crypto/ecc/secp256k1"
	"github.com/consensys/gnark-crypto/ecc/secp256k1/fr"

	"github.com/perch/perch/nostr"
)

// The search for bad signatures measures cost in single verifications.
const (
	sumFixedCost   = 1.2  // of one sum, whatever its size
	sumCostPerItem = 0.12 // of each equation in a sum
	startingCredit = 0.15 // per equation: what the search may spend before it has saved anything
)

// author is a distinct key in a batch.
type author struct {
	point  secp256k1.G1Affine
	scalar fr.Element // its equations' challenges, while a sum is being gathered
}

// batch is the working state of one check. Its buffers are reused.
type batch struct {
	events      []*nostr.Event
	valid       []bool
	equations   []equation
	authors     []author
	authorIndex map[nostr.PubKey]int
	terms       []term
	multiExp    multiExp
	credit      float64
}

// search accepts equations whose total is zero, and otherwise halves them until btcec has only a few
// left to verify. The second half's sum is obtained by subtraction. Sums are paid for by the verifications
// that they save, so however the bad signatures are placed, the search wastes at most its starting credit.
func (b *batch) search(equations []equation, total secp256k1.G1Jac) {
	if isZero(&total) {
		for i := range equations {
			b.valid[equations[i].event] = true
		}
		b.credit += float64(len(equations))
		return
	}
	first, second := equations[:len(equations)/2], equations[len(equations)/2:]
	cost := sumFixedCost + sumCostPerItem*float64(len(first))
	if cost > b.credit || cost > float64(len(first)) {
		for i := range equations {
			b.verifySingle(equations[i].event)
		}
		return
	}
	b.credit -= cost
	firstSum := b.sum(first)
	secondSum := *total.SubAssign(&firstSum)
	if isZero(&secondSum) { // the valid half goes first, since it earns credit for the other
		first, firstSum, second, secondSum = second, secondSum, first, firstSum
	}
	b.search(first, firstSum)
	b.search(second, secondSum)
}

// verifySingle verifies one event with btcec.
func (b *batch) verifySingle(i int) bool {
	b.valid[i] = b.events[i].Verify()
	return b.valid[i]
}

// sum adds up the equations, with one term for each nonce, each distinct author and the generator.
func (b *batch) sum(equations []equation) secp256k1.G1Jac {
	b.terms = b.terms[:0]
	var responses fr.Element
	for i := range equations {
		q := &equations[i]
		b.terms = append(b.terms, q.nonce)
		scalar := &b.authors[q.author].scalar
		scalar.Add(scalar, &q.challenge)
		responses.Sub(&responses, &q.response)
	}
	for i := range equations {
		if a := &b.authors[equations[i].author]; !a.scalar.IsZero() {
			b.terms = append(b.terms, term{a.point, a.scalar.Bits()})
			a.scalar.SetZero()
		}
	}
	_, generator := secp256k1.Generators()
	b.terms = append(b.terms, term{generator, responses.Bits()})
	return b.multiExp.sum(b.terms)
}

func isZero(p *secp256k1.G1Jac) bool { return p.Z.IsZero() }
