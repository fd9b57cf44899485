package verify

import (
	"crypto/rand"
	"crypto/sha256"
	"slices"

	"github.com/consensys/gnark-crypto/ecc/secp256k1"
	"github.com/consensys/gnark-crypto/ecc/secp256k1/fp"
	"github.com/consensys/gnark-crypto/ecc/secp256k1/fr"

	"github.com/perch/perch/nostr"
)

// weightBytes is the size of a random weight. A wrong sum comes to zero with probability 2^-128.
const weightBytes = 16

var challengeTag = sha256.Sum256([]byte("BIP0340/challenge"))

// equation is one signature's R + e·P - s·G = 0, multiplied by a secret random weight so that
// the errors of several equations cannot be made to cancel.
type equation struct {
	event     int        // index in the batch
	author    int        // index of P among the batch's authors
	nonce     term       // weight·R
	challenge fr.Element // weight·e
	response  fr.Element // weight·s
}

// set fills in the equation's values. It reports false for a signature that BIP-340 refuses
// outright: s out of range, or r not the x coordinate of a point.
func (q *equation) set(e *nostr.Event) bool {
	signature := e.Signature()
	r, s := signature[:32], signature[32:]
	if q.response.SetBytesCanonical(s) != nil {
		return false
	}
	var ok bool
	if q.nonce.point, ok = liftX(r); !ok {
		return false
	}

	challenge := sha256.Sum256(slices.Concat(challengeTag[:], challengeTag[:], r, e.PubKey[:], e.ID[:]))
	q.challenge.SetBytes(challenge[:])

	var random [fr.Bytes]byte
	_, _ = rand.Read(random[fr.Bytes-weightBytes:]) // documented never to fail
	var weight fr.Element
	weight.SetBytes(random[:])
	q.nonce.scalar = weight.Bits()
	q.challenge.Mul(&q.challenge, &weight)
	q.response.Mul(&q.response, &weight)
	return true
}

// liftX returns the point with this x coordinate and an even y, if there is one.
func liftX(x []byte) (p secp256k1.G1Affine, ok bool) {
	if p.X.SetBytesCanonical(x) != nil {
		return p, false
	}
	_, b := secp256k1.CurveCoefficients()
	var ySquared fp.Element
	ySquared.Square(&p.X).Mul(&ySquared, &p.X).Add(&ySquared, &b)
	if p.Y.Sqrt(&ySquared) == nil {
		return p, false
	}
	if p.Y.Bits()[0]&1 == 1 {
		p.Y.Neg(&p.Y)
	}
	return p, true
}
