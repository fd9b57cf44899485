package visit

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
)

// GenericClient names the client profile that the others are variations of.
const GenericClient = "generic"

const maxWeight = 1000

// Mix is a weighted choice of client profiles: each occurs once for each unit of its weight.
type Mix []profile

// ListClients returns the names of the client profiles.
func ListClients() []string { return slices.Sorted(maps.Keys(profileOverrides)) }

// ParseMix parses client names with optional weights, such as "generic=3,damus".
func ParseMix(text string) (mix Mix, err error) {
	for entry := range strings.SplitSeq(text, ",") {
		name, weightText, hasWeight := strings.Cut(entry, "=")
		override, found := profileOverrides[name]
		if !found {
			return nil, fmt.Errorf("unknown client %q, expected one of %s", name, strings.Join(ListClients(), ", "))
		}
		weight := 1
		if hasWeight {
			if weight, err = strconv.Atoi(weightText); err != nil || weight < 1 || weight > maxWeight {
				return nil, fmt.Errorf("weight %q of client %s is not an integer from 1 to %d", weightText, name, maxWeight)
			}
		}
		mix = append(mix, slices.Repeat(Mix{newProfile(override)}, weight)...)
	}
	return mix, nil
}

// getProfile returns the profile of a visit. Each block of len(m) visits is a permutation of m, so the proportions are exact.
func (m Mix) getProfile(seed uint64, visitIndex int) profile {
	random := rand.New(rand.NewPCG(seed, 3<<32+uint64(visitIndex/len(m))))
	return m[random.Perm(len(m))[visitIndex%len(m)]]
}
