package workload

import (
	"math"
	"math/rand/v2"
	"strconv"

	"github.com/perch/perch/nostr"
)

const (
	fullUserCount    = 10_000
	fullVisitorCount = 3000

	medianFollowCount = 150
	followCountSigma  = 0.8
	maxFollowCount    = 850 // keeps a follow list within the common event size limit of 64 KiB
)

// Population is the users of the visit workload. A user's index is also their
// Zipf popularity rank. It is safe for concurrent use.
type Population struct {
	*Keys
	// Visitors holds the indexes of the users who have lists and make visits.
	Visitors []int

	seed      uint64
	scale     float64
	userCount int
}

// NewPopulation returns 10,000 users and 3,000 visitors, both multiplied by scale, which must be at least 0.002.
func NewPopulation(seed uint64, scale float64) *Population {
	p := &Population{seed: seed, scale: scale}
	p.userCount = p.applyScale(fullUserCount)
	p.Keys = NewKeys(seed, p.userCount)
	p.Visitors = rand.New(rand.NewPCG(seed, 5)).Perm(p.userCount)[:p.applyScale(fullVisitorCount)]
	return p
}

func (p *Population) applyScale(count int) int { return int(math.Round(float64(count) * p.scale)) }

// GetFollows returns a user's fixed follow list: its length is log-normal, and at
// most half of the population, and its members are drawn by popularity.
func (p *Population) GetFollows(user int) []nostr.PubKey {
	random := rand.New(rand.NewPCG(p.seed, 1<<32+uint64(user)))
	count := int(math.Ceil(medianFollowCount * math.Exp(followCountSigma*random.NormFloat64())))
	return several(&Queries{rand: random, rank: zipf}, p.public, min(count, maxFollowCount, p.userCount/2))
}

// DrawHashtag returns a hashtag with the distribution that notes have.
func DrawHashtag(random *rand.Rand) string { return "topic" + strconv.Itoa(zipf(random, hashtags)) }
