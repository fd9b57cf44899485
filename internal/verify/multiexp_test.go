package verify

import (
	"math/big"
	"math/rand/v2"
	"testing"

	"github.com/consensys/gnark-crypto/ecc"
	"github.com/consensys/gnark-crypto/ecc/secp256k1"
	"github.com/consensys/gnark-crypto/ecc/secp256k1/fr"
)

// Small multiples of one point, of both signs, meet as equals and opposites in the buckets.
func TestSumsAgreeWithGnarkAtEveryWindowWidth(t *testing.T) {
	var points []secp256k1.G1Affine
	for _, multiple := range []int64{1, 2, 3, 4, 1 << 40, 987654321} {
		var p, opposite secp256k1.G1Affine
		p.ScalarMultiplicationBase(big.NewInt(multiple))
		points = append(points, p, *opposite.Neg(&p))
	}
	random := rand.New(rand.NewPCG(5, 6))
	var m multiExp
	for _, size := range []int{1, 2, 3, 5, 9, 20, 40, 80, 160, 300, 600, 1100, 2100, 7} {
		terms, chosen, scalars := make([]term, size), make([]secp256k1.G1Affine, size), make([]fr.Element, size)
		for i := range terms {
			switch random.IntN(4) {
			case 0:
				scalars[i].SetInt64(random.Int64N(9) - 4) // zero, tiny, or next to the order
			case 1:
				scalars[i].SetUint64(random.Uint64())
			default:
				scalars[i] = fr.Element{random.Uint64(), random.Uint64(), random.Uint64(), random.Uint64() >> 1}
			}
			chosen[i] = points[random.IntN(len(points))]
			terms[i] = term{chosen[i], scalars[i].Bits()}
		}
		var expected secp256k1.G1Jac
		if _, err := expected.MultiExp(chosen, scalars, ecc.MultiExpConfig{}); err != nil {
			t.Fatal(err)
		}
		if got := m.sum(terms); !got.Equal(&expected) {
			t.Errorf("%d terms: got %v, expected %v", size, &got, &expected)
		}
	}
}
