package cache

import (
	"context"
	"errors"
	"strconv"
	"testing"

	"github.com/perch/perch/internal/query"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

func (r *testStore) count(filters []nostr.Filter, v *View) int {
	return fixture.Must(r.Count(context.Background(), filters, v))
}

// openWithNotes returns an in-memory store with one note for each created_at below noteCount.
func openWithNotes(tb testing.TB, noteCount int) *testStore {
	r := newTestStore(tb, Config{Role: RoleCache})
	tb.Cleanup(func() { fixture.Check(tb, r.Close()) })
	for i := range noteCount {
		r.expectOutcome(Stored, makeEvent(i%50, 1, int64(i), ""))
	}
	return r
}

func makeOverlappingFilters(filterCount int) (filters []nostr.Filter) {
	for i := range filterCount {
		filters = append(filters, fixture.Filter(`{"kinds":[1],"since":%d}`, filterCount-1-i))
	}
	return filters
}

// batchContext calls onBatch each time that Count checks for cancellation, which is before each
// batch.
type batchContext struct {
	context.Context
	onBatch func() error
}

func (c batchContext) Err() error { return c.onBatch() }

func TestCountIsLinearInOverlappingFiltersAndReleasesTheLock(t *testing.T) {
	const noteCount, batchesPerFilter = 2*query.MaxBatchSteps + 1000, 3
	r := openWithNotes(t, noteCount)
	for _, filterCount := range []int{2, 100} {
		batchCount := 0
		ctx := batchContext{t.Context(), func() error {
			batchCount++
			r.expectOutcome(Stored, makeEvent(bob, 7, int64(batchCount), strconv.Itoa(filterCount))) // needs the write lock
			return nil
		}}
		count, err := r.Count(ctx, makeOverlappingFilters(filterCount), nil)
		if count != noteCount || err != nil || batchCount != batchesPerFilter*filterCount {
			t.Errorf("%d filters: count %d in %d batches, error %v; expected %d in %d", filterCount, count, batchCount, err, noteCount, batchesPerFilter*filterCount)
		}
	}
}

func TestCountStopsAtTheFirstBatchAfterCancellation(t *testing.T) {
	r, batchCount := openWithNotes(t, 2*query.MaxBatchSteps), 0
	ctx := batchContext{t.Context(), func() error {
		if batchCount++; batchCount >= 2 {
			return context.Canceled
		}
		return nil
	}}
	if _, err := r.Count(ctx, makeOverlappingFilters(100), nil); !errors.Is(err, context.Canceled) || batchCount != 2 {
		t.Errorf("error %v after %d batches, expected cancellation after 2", err, batchCount)
	}
}

func TestABatchIsBoundedByTheListsThatItReads(t *testing.T) {
	const eventCount, tagCount = 200, 400
	r, filter := openTestStore(t, RoleCache, 0), nostr.All()
	var tags, values []string
	for i := range tagCount {
		tags, values = append(tags, "t", strconv.Itoa(i)), append(values, strconv.Itoa(i))
	}
	for i := range eventCount {
		r.expectOutcome(Stored, makeEvent(alice, 1, int64(i), "", tags...))
	}
	anyOf, allOf := filter, filter
	anyOf.Authors, anyOf.Tags = []nostr.PubKey{makePubKey(alice)}, []nostr.TagValues{{Name: "t", Values: values}}
	allOf.AllOf = []nostr.TagValues{{Name: "t", Values: values}}
	for name, f := range map[string]nostr.Filter{"any of": anyOf, "all of": allOf} {
		f.Normalize()
		q, batchCount := r.newSearch(&f, nil), 1
		for !r.searchBatch(q, eventCount+1) {
			batchCount++
		}
		if minimum := eventCount * tagCount / query.MaxBatchSteps / 2; len(q.found) != eventCount || batchCount < minimum {
			t.Errorf("%s: %d events in %d batches, expected %d in at least %d", name, len(q.found), batchCount, eventCount, minimum)
		}
	}
}

func BenchmarkCountOverlappingFilters(b *testing.B) {
	r := openWithNotes(b, 77_000)
	for _, filterCount := range []int{100, 200} {
		filters := makeOverlappingFilters(filterCount)
		b.Run(strconv.Itoa(filterCount), func(b *testing.B) { runLoop(b, func(int) { r.count(filters, nil) }) })
	}
}
