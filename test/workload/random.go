package workload

import (
	"math"
	"math/rand/v2"
	"strings"
)

// zipf draws a rank below n, the r-th with a chance close to 1/r of the first's.
// The standard library's generator cannot take an exponent of 1.
func zipf(r *rand.Rand, n int) int {
	// Inverts the integral of 1/x from 0.5 to n+0.5.
	rank := math.Round(0.5 * math.Pow(float64(2*n+1), r.Float64()))
	return min(max(int(rank), 1), n) - 1
}

// prose makes filler that compresses about as well as the real thing.
type prose struct {
	rand  *rand.Rand
	words []string
}

func newProse(seed uint64) *prose {
	p := &prose{rand: rand.New(rand.NewPCG(seed, 1)), words: make([]string, 4000)}
	for i := range p.words {
		p.words[i] = p.letters("eeeeeeeetttttaaaaooooiiinnnssshhrrddllcumwfgypbvk", 2+p.rand.IntN(8))
	}
	copy(p.words[30:], []string{"\n\n", `"gm"`, "⚡", "café", "おはよう", "🤙"})
	return p
}

// text returns words whose length in bytes varies widely about the mean.
func (p *prose) text(mean int) string {
	var text strings.Builder
	for length := int(float64(mean) * min(p.rand.ExpFloat64(), 8)); text.Len() <= length; {
		text.WriteString(p.words[zipf(p.rand, len(p.words))])
		text.WriteByte(' ')
	}
	return text.String()
}

func (p *prose) hex(n int) string { return p.letters("0123456789abcdef", n) }

func (p *prose) letters(alphabet string, n int) string {
	text := make([]byte, n)
	for i := range text {
		text[i] = alphabet[p.rand.IntN(len(alphabet))]
	}
	return string(text)
}
