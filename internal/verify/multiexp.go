package verify

import (
	"math/bits"
	"slices"

	"github.com/consensys/gnark-crypto/ecc/secp256k1"
	"github.com/consensys/gnark-crypto/ecc/secp256k1/fp"
	"github.com/consensys/gnark-crypto/ecc/secp256k1/fr"
)

// additionsPerInversion is how many point additions share one field inversion.
const additionsPerInversion = 512

// term is scalar·point. The scalar is in little-endian words.
type term struct {
	point  secp256k1.G1Affine
	scalar [fr.Limbs]uint64
}

// addition is a pending p+q whose result belongs in a bucket.
type addition struct {
	p, q   secp256k1.G1Affine
	run    fp.Element // the slope's denominator
	before fp.Element // the product of the runs queued before this one
	bucket int
}

// multiExp sums terms by Pippenger's bucket method, and keeps its buffers from one sum to the next.
//
// gnark-crypto's own MultiExp starts a goroutine per window, sizes its windows for 256-bit scalars
// and adds in affine coordinates only from thousands of points on. This one stays on the caller's
// goroutine and always adds in affine coordinates, at half the field multiplications.
type multiExp struct {
	width   int                  // bits per window
	buckets []secp256k1.G1Affine // by window, then digit; the point at infinity when empty
	queue   []addition
}

func (m *multiExp) sum(terms []term) secp256k1.G1Jac {
	// The width balances the additions into buckets against those that empty them.
	m.width = min(max(bits.Len(uint(len(terms)))-3, 3), 9)
	windows := fr.Bits/m.width + 1 // signed digits can carry out of the top bit
	size := m.bucket(windows, 1)
	m.buckets = slices.Grow(m.buckets[:0], size)[:size]
	clear(m.buckets)

	for i := range terms {
		m.scatter(&terms[i])
	}
	m.flushUntilBelow(1)
	m.foldIntoPowersOfTwo(windows)

	var total secp256k1.G1Jac
	total.FromAffine(new(secp256k1.G1Affine))
	for bit := windows*m.width - 1; bit >= 0; bit-- {
		total.DoubleAssign()
		total.AddMixed(&m.buckets[m.bucket(bit/m.width, 1<<(bit%m.width))])
	}
	return total
}

// bucket locates the bucket of a digit from 1 to 2^(width-1).
func (m *multiExp) bucket(window, digit int) int {
	return window<<(m.width-1) + digit - 1
}

// scatter adds the point to one bucket for each signed digit of the scalar.
func (m *multiExp) scatter(t *term) {
	var negated secp256k1.G1Affine
	negated.Neg(&t.point)
	rest, carry, base := t.scalar, 0, 1<<m.width
	for window := 0; carry != 0 || rest != [fr.Limbs]uint64{}; window++ {
		digit := int(rest[0]&uint64(base-1)) + carry
		for i := range fr.Limbs - 1 {
			rest[i] = rest[i]>>m.width | rest[i+1]<<(64-m.width)
		}
		rest[fr.Limbs-1] >>= m.width

		point := &t.point
		carry = 0
		if digit > base/2 {
			digit, carry, point = base-digit, 1, &negated
		}
		if digit != 0 {
			m.add(m.bucket(window, digit), point)
		}
	}
	m.flushUntilBelow(additionsPerInversion)
}

// foldIntoPowersOfTwo empties every bucket whose digit is not a power of two, using
// d·P = h·P + (d-h)·P, where h is the highest power of two below d.
func (m *multiExp) foldIntoPowersOfTwo(windows int) {
	for high := 1 << (m.width - 2); high > 1; high /= 2 {
		for window := range windows {
			for low := 1; low < high; low++ {
				if point := &m.buckets[m.bucket(window, high+low)]; !point.IsInfinity() {
					m.add(m.bucket(window, high), point)
					m.add(m.bucket(window, low), point)
				}
			}
			m.flushUntilBelow(additionsPerInversion)
		}
		m.flushUntilBelow(1)
	}
}

// add puts a finite point into an empty bucket, or else takes the bucket's point out and queues
// the pair. Queued additions thus never depend on each other.
func (m *multiExp) add(bucket int, p *secp256k1.G1Affine) {
	current := &m.buckets[bucket]
	switch {
	case current.IsInfinity():
		*current = *p
		return
	case current.X.Equal(&p.X) && !current.Y.Equal(&p.Y): // opposites cancel
	default:
		m.queue = slices.Grow(m.queue, 1)[:len(m.queue)+1]
		a := &m.queue[len(m.queue)-1]
		a.p, a.q, a.bucket = *current, *p, bucket
	}
	*current = secp256k1.G1Affine{}
}

// flushUntilBelow flushes until fewer than length additions are queued.
func (m *multiExp) flushUntilBelow(length int) {
	for len(m.queue) >= length {
		m.flush()
	}
}

// flush performs the queued additions with one inversion (Montgomery's trick) and returns the
// results to their buckets, which may queue further additions.
func (m *multiExp) flush() {
	queue := m.queue
	product := fp.One()
	for i := range queue {
		a := &queue[i]
		if a.run.Sub(&a.q.X, &a.p.X).IsZero() {
			a.run.Double(&a.p.Y) // never zero: the group's order is odd
		}
		a.before = product
		product.Mul(&product, &a.run)
	}
	product.Inverse(&product)
	for i := len(queue) - 1; i >= 0; i-- {
		a := &queue[i]
		a.before.Mul(&a.before, &product)
		product.Mul(&product, &a.run)
		a.finish(&a.before)
	}
	// Each result queues at most one addition, so the new queue never overtakes the old.
	m.queue = queue[:0]
	for i := range queue {
		result := queue[i].p
		m.add(queue[i].bucket, &result)
	}
}

// finish leaves p+q in p.
func (a *addition) finish(inverseRun *fp.Element) {
	var slope, x, y fp.Element
	if a.p.X.Equal(&a.q.X) {
		fp.MulBy3(slope.Square(&a.p.X))
	} else {
		slope.Sub(&a.q.Y, &a.p.Y)
	}
	slope.Mul(&slope, inverseRun)
	x.Square(&slope).Sub(&x, &a.p.X).Sub(&x, &a.q.X)
	y.Sub(&a.p.X, &x).Mul(&y, &slope).Sub(&y, &a.p.Y)
	a.p.X, a.p.Y = x, y
}
