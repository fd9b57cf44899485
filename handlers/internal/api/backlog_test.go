package api

import (
	"math"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/perch/perch/internal/budget"
)

func TestABacklogHandsOverEveryFrameInOrderAndKeepsItsBounds(t *testing.T) {
	padding := strings.Repeat(" ", maxHistoryBytes/3)
	rapid.Check(t, func(t *rapid.T) {
		var b backlog
		root := budget.New(nil, 0)
		b.init(root)
		var pushed []frame
		var next, highest uint64 = 1, 0
		t.Repeat(map[string]func(*rapid.T){
			"push": func(t *rapid.T) {
				size := rapid.SampledFrom([]int{0, 100, len(padding)}).Draw(t, "size")
				f := frame{text: strconv.Itoa(len(pushed)) + padding[:size]}
				if rapid.Bool().Draw(t, "stored") {
					f.storedAt = new(time.Now())
				}
				pushed = append(pushed, f)
				if !b.push(f, math.MaxInt64) {
					t.Fatal("push failed below its limit")
				}
			},
			"take": func(t *rapid.T) {
				frames, last := b.take(nil, rapid.Int64Range(1, maxHistoryBytes).Draw(t, "bytes"))
				first := last + 1 - uint64(len(frames))
				if first != next || (len(frames) == 0) != (int(next) > len(pushed)) {
					t.Fatalf("took %d frames from %d; %d of %d was next", len(frames), first, next, len(pushed))
				}
				for _, f := range frames {
					if f != pushed[next-1] {
						t.Fatalf("frame %d is not the one pushed", next)
					}
					highest = max(highest, next)
					next++
				}
			},
			"rewind": func(t *rapid.T) {
				seen := rapid.Uint64Range(0, highest+1).Draw(t, "seen")
				ok := b.rewind(seen)
				if (seen == highest && !ok) || (seen > highest && ok) {
					t.Fatalf("rewind(%d) = %v after %d were sent", seen, ok, highest)
				}
				if ok {
					next = seen + 1
				}
			},
			"forget": func(t *rapid.T) { b.trimHistory(rapid.Uint64Range(0, highest+1).Draw(t, "through")) },
			"": func(t *rapid.T) {
				unsent := map[bool]int64{}
				for _, f := range pushed[highest:] {
					unsent[f.storedAt != nil] += f.getSize()
				}
				stored, live, history := b.storedBudget.Used(), b.liveBudget.Used(), b.historyBudget.Used()
				if stored != unsent[true] || live != unsent[false] || history > maxHistoryBytes {
					t.Fatalf("counts %d stored, %d live and %d of history; unsent: %v", stored, live, history, unsent)
				}
			},
		})
		if b.clear(); root.Used() != 0 {
			t.Fatalf("%d bytes remain reserved after clear", root.Used())
		}
	})
}

func TestABacklogIsAsOldAsItsOldestUnsentAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b backlog
		b.init(nil)
		answer := func() time.Time {
			time.Sleep(time.Second)
			b.push(frame{text: "first", storedAt: new(time.Now())}, 0)
			b.push(frame{text: "second", storedAt: new(time.Now())}, 0)
			return time.Now()
		}
		expect := func(expected time.Time) {
			t.Helper()
			if got := b.getWaitStart(); !got.Equal(expected) {
				t.Errorf("waiting since %v, expected %v", got, expected)
			}
			b.take(nil, 1)
		}
		older, newer := answer(), answer()
		time.Sleep(time.Second)
		for _, since := range []time.Time{older, older, newer, newer, time.Now(), {}} {
			expect(since)
		}
	})
}
