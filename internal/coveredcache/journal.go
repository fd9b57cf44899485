package coveredcache

import (
	"sort"
	"time"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/nostr"
)

const (
	minJournalBytes = 1 << 20
	maxJournalBytes = 32 << 20
	// journalSpan is longer than a fetch, at any archive timeout under 30 s.
	journalSpan = 2 * time.Minute
)

// journal lists the feeds' recent events, oldest first.
//
// It closes two races. A fetch begins; the archive answers it; the feed brings
// a new event, which is evicted; the fetch commits, and would cover a range
// that lacks the event. Or the evicted event had replaced one in the answer,
// which would be stored again.
type journal struct {
	budget        budget.Budget
	arrivals      budget.Queue[arrival]
	completeAfter int64 // every event that arrived after this time is listed
}

type arrival struct {
	event  *nostr.Event
	source cache.Source
}

func (j *journal) init(maxBytes int64) {
	j.budget.Init(nil, min(max(maxBytes, minJournalBytes), maxJournalBytes), 0)
	j.arrivals.Init(&j.budget, func(a arrival) int64 { return a.event.Size() })
}

func (j *journal) add(e *nostr.Event, source cache.Source) {
	j.arrivals.ForcePush(arrival{e, source})
	for j.budget.Used() > j.budget.Limit() || (j.arrivals.Len() > 0 && j.arrivals.Items()[0].source.At < source.At-int64(journalSpan)) {
		j.completeAfter = max(j.completeAfter, j.arrivals.Items()[0].source.At)
		j.arrivals.RemoveThrough(j.arrivals.LastRemoved() + 1)
	}
}

// listSince returns the arrivals at or after start.
func (j *journal) listSince(start int64) []arrival {
	all := j.arrivals.Items()
	return all[sort.Search(len(all), func(i int) bool { return all[i].source.At >= start }):]
}
