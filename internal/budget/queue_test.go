package budget

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"pgregory.net/rapid"
)

// newSizeQueue returns a queue in which each item is its own size.
func newSizeQueue(b *Budget) *Queue[int64] {
	q := new(Queue[int64])
	q.Init(b, func(item int64) int64 { return item })
	return q
}

func TestQueueMatchesASliceModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const limit = 40
		root := New(nil, 1000)
		q := newSizeQueue(New(root, limit))
		q.MaxSpare = rapid.SampledFrom([]int{0, 4}).Draw(t, "MaxSpare")
		var pushed []int64
		removedCount := 0
		sumSizes := func() (total int64) {
			for _, size := range pushed[removedCount:] {
				total += size
			}
			return total
		}
		fits := func(size int64) bool { return sumSizes() == 0 || sumSizes()+size <= limit }
		sizes := rapid.OneOf(rapid.Int64Range(1, 8), rapid.Int64Range(1, limit+5))
		t.Repeat(map[string]func(*rapid.T){
			"TryPush": func(t *rapid.T) {
				size := sizes.Draw(t, "size")
				if expected := fits(size); q.TryPush(size) != expected {
					t.Fatalf("TryPush(%d) did not return %v", size, expected)
				} else if expected {
					pushed = append(pushed, size)
				}
			},
			"ForcePush": func(t *rapid.T) {
				pushed = append(pushed, sizes.Draw(t, "size"))
				q.ForcePush(pushed[len(pushed)-1])
			},
			"PushEvicting": func(t *rapid.T) {
				size := sizes.Draw(t, "size")
				for !fits(size) {
					removedCount++
				}
				pushed = append(pushed, size)
				q.PushEvicting(size)
			},
			"RemoveThrough": func(t *rapid.T) {
				position := rapid.IntRange(0, len(pushed)+1).Draw(t, "position")
				removedCount = max(removedCount, min(position, len(pushed)))
				q.RemoveThrough(uint64(position))
			},
			"TakeAll": func(t *rapid.T) {
				if items := q.TakeAll(); !slices.Equal(items, pushed[removedCount:]) {
					t.Fatalf("TakeAll returned %v, expected %v", items, pushed[removedCount:])
				}
				removedCount = len(pushed)
			},
			"": func(t *rapid.T) {
				if q.Bytes() != sumSizes() || root.Used() != sumSizes() {
					t.Fatalf("the queue has %d bytes and the root %d, expected %d", q.Bytes(), root.Used(), sumSizes())
				}
				if q.Len() == 0 && cap(q.items) > q.MaxSpare {
					t.Fatalf("an empty queue retains an array of %d items", cap(q.items))
				}
				for position := range len(pushed) + 2 {
					items, ok := q.ItemsAfter(uint64(position))
					if ok != (removedCount <= position && position <= len(pushed)) || (ok && !slices.Equal(items, pushed[position:])) {
						t.Fatalf("ItemsAfter(%d) returned %v, %v after %d of %v were removed", position, items, ok, removedCount, pushed)
					}
				}
			},
		})
	})
}

func TestPushEvictingKeepsTheNewestItemWhenOthersUseTheBudget(t *testing.T) {
	shared := New(nil, 10)
	q := newSizeQueue(shared)
	q.PushEvicting(1)
	shared.ForceReserve(9)
	if q.PushEvicting(2); !slices.Equal(q.Items(), []int64{2}) || shared.Used() != 11 {
		t.Errorf("items are %v with %d bytes reserved, expected [2] with 11", q.Items(), shared.Used())
	}
}

func TestPushWaitingBlocksUntilItemsAreRemovedOrTheContextEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		b := New(nil, 10)
		q := newSizeQueue(b)
		results := make(chan error, 3)
		ctx, cancel := context.WithCancel(t.Context())
		for _, size := range []int64{8, 5, 6} {
			go func() {
				mu.Lock()
				defer mu.Unlock()
				results <- q.PushWaiting(ctx, &mu, size)
			}()
			synctest.Wait()
		}
		mu.Lock()
		first := q.TakeAll()
		mu.Unlock()
		synctest.Wait()
		cancel()
		if err := errors.Join(<-results, <-results); err != nil || !errors.Is(<-results, context.Canceled) {
			t.Fatalf("expected two pushes to succeed (error: %v), and the third to be cancelled", err)
		}
		if second := q.TakeAll(); !slices.Equal(first, []int64{8}) || !slices.Equal(second, []int64{5}) || b.Used() != 0 {
			t.Errorf("took %v and %v, leaving %d bytes; expected [8], [5] and 0", first, second, b.Used())
		}
	})
}

func TestQueueWithASpareArrayDoesNotAllocate(t *testing.T) {
	q := newSizeQueue(New(nil, 10))
	q.MaxSpare = 8
	if count := testing.AllocsPerRun(10, func() { q.TryPush(1); q.TryPush(2); q.Clear() }); count != 0 {
		t.Errorf("%v allocations per run, expected 0", count)
	}
}
