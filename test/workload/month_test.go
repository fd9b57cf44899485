package workload_test

import (
	"math"
	"slices"
	"testing"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/workload"
)

func TestMonthHasTheSpecifiedMix(t *testing.T) {
	const userCount, visitorCount, activityCount = 200, 60, 5080
	counts, replyCount := map[nostr.Kind]int{}, 0
	for e := range workload.NewPopulation(1, 0.02).StreamMonth(workload.DefaultNewest) {
		if age := workload.DefaultNewest - e.CreatedAt; age < 0 || age > workload.MonthSeconds {
			t.Fatalf("event %s is %d seconds old, expected at most a month", e.ID, age)
		}
		if _, isReply := e.Tag("e"); isReply && e.Kind == workload.KindNote {
			replyCount++
		} else if counts[e.Kind]++; counts[e.Kind] == 1 && !e.Verify() {
			t.Errorf("the first event of kind %d has an invalid signature", e.Kind)
		}
	}
	if counts[workload.KindProfile] != userCount || counts[workload.KindFollows] != visitorCount {
		t.Errorf("counts by kind: %v, expected %d profiles and %d follow lists", counts, userCount, visitorCount)
	}
	for name, share := range map[string]struct{ count, percent int }{
		"notes": {counts[workload.KindNote], 25}, "replies": {replyCount, 20}, "reactions": {counts[workload.KindReaction], 37},
		"reposts": {counts[workload.KindRepost], 6}, "zaps": {counts[workload.KindZap], 6}, "gift wraps": {counts[nostr.KindGiftWrap], 6},
	} {
		if actual := 100 * float64(share.count) / activityCount; math.Abs(actual-float64(share.percent)) > 1.5 {
			t.Errorf("%s: %.1f%%, expected %d%%", name, actual, share.percent)
		}
	}
}

func TestMonthIsDeterminedByItsSeed(t *testing.T) {
	generate := func(seed uint64) (lines []string) {
		for e := range workload.NewPopulation(seed, 0.002).StreamMonth(workload.DefaultNewest) {
			lines = append(lines, e.JSON)
		}
		return lines
	}
	if first := generate(1); !slices.Equal(first, generate(1)) || slices.Equal(first, generate(2)) {
		t.Error("expected equal events for equal seeds, and different events for different seeds")
	}
}

func TestMedianFollowCountIs150(t *testing.T) {
	population := workload.NewPopulation(1, 1)
	var counts []int
	for _, user := range population.Visitors[:1000] {
		counts = append(counts, len(population.GetFollows(user)))
	}
	if slices.Sort(counts); counts[500] < 135 || counts[500] > 165 {
		t.Errorf("median follow count %d, expected about 150", counts[500])
	}
}
