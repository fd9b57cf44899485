package workload

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"math/big"
	"runtime"
	"slices"
	"sync"

	"github.com/consensys/gnark-crypto/ecc/secp256k1"
	"github.com/consensys/gnark-crypto/ecc/secp256k1/fr"

	"github.com/perch/perch/nostr"
)

// noncesPerRun is how many signatures share one scalar multiplication.
const noncesPerRun = 512

// Keys are numbered authors who sign in bulk. Their secrets and nonces are
// consecutive scalars, so that each point costs an addition rather than a
// multiplication. The signatures are valid BIP-340, and give the secrets away.
type Keys struct {
	public  []nostr.PubKey
	secrets map[nostr.PubKey]fr.Element
}

// NewKeys returns the first n authors of a seed.
func NewKeys(seed uint64, n int) *Keys {
	k := &Keys{secrets: make(map[nostr.PubKey]fr.Element, n)}
	for _, pair := range consecutivePairs(sha256.Sum256(fmt.Appendf(nil, "perch workload %d", seed)), n) {
		k.public = append(k.public, pair.x)
		k.secrets[pair.x] = pair.scalar
	}
	return k
}

// PubKey returns the public key of author i.
func (k *Keys) PubKey(i int) nostr.PubKey { return k.public[i] }

// Sign returns signed copies of events that these authors wrote, using every core.
func (k *Keys) Sign(events []*nostr.Event) []*nostr.Event {
	signed := slices.Clone(events)
	cores := make(chan struct{}, runtime.GOMAXPROCS(0))
	var signers sync.WaitGroup
	for run := range slices.Chunk(signed, noncesPerRun) {
		cores <- struct{}{}
		signers.Go(func() {
			for i, nonce := range consecutivePairs(run[0].ID, len(run)) {
				run[i] = k.sign(*run[i], nonce)
			}
			<-cores
		})
	}
	signers.Wait()
	return signed
}

func (k *Keys) sign(e nostr.Event, nonce pair) *nostr.Event {
	tag := sha256.Sum256([]byte("BIP0340/challenge"))
	challenge := sha256.Sum256(slices.Concat(tag[:], tag[:], nonce.x[:], e.PubKey[:], e.ID[:]))
	secret := k.secrets[e.PubKey]
	var s fr.Element
	s.SetBytes(challenge[:]).Mul(&s, &secret).Add(&s, &nonce.scalar)
	proof := s.Bytes()
	const end = `"}`
	e.JSON = e.JSON[:len(e.JSON)-128-len(end)] + hex.EncodeToString(nonce.x[:]) + hex.EncodeToString(proof[:]) + end
	return &e
}

// pair is a scalar whose point has that x and, as BIP-340 requires, an even y.
type pair struct {
	scalar fr.Element
	x      [32]byte
}

func consecutivePairs(first [32]byte, n int) []pair {
	_, generator := secp256k1.Generators()
	var scalar fr.Element
	scalar.SetBytes(first[:])
	var point secp256k1.G1Jac
	point.ScalarMultiplicationBase(scalar.BigInt(new(big.Int)))
	points := make([]secp256k1.G1Jac, n)
	for i := range points {
		points[i] = point
		point.AddMixed(&generator)
	}
	one := fr.One()
	pairs := make([]pair, n)
	for i, affine := range secp256k1.BatchJacobianToAffineG1(points) {
		pairs[i] = pair{scalar: scalar, x: affine.X.Bytes()}
		if y := affine.Y.Bytes(); y[31]&1 == 1 {
			pairs[i].scalar.Neg(&scalar)
		}
		scalar.Add(&scalar, &one)
	}
	return pairs
}
