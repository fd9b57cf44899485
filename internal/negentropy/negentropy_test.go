package negentropy_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/generate"
)

type exchange = func(context.Context, []byte) ([]byte, error)

func relay(items []negentropy.Item, frameLimit int) exchange {
	set := negentropy.NewSet(items)
	return func(_ context.Context, message []byte) ([]byte, error) { return set.Respond(message, frameLimit) }
}

func unhex(text string) []byte {
	message, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		panic(err)
	}
	return message
}

func TestReconcilingFindsExactlyTheDifferencesWithinTheFrameLimits(t *testing.T) {
	limits := rapid.OneOf(rapid.Just(0), rapid.IntRange(negentropy.MinFrameLimit, 9000))
	rapid.Check(t, func(t *rapid.T) {
		p, ourLimit, theirLimit := generate.DrawSetPair(t, 24), limits.Draw(t, "our limit"), limits.Draw(t, "their limit")
		respond := relay(p.Remote, theirLimit)
		have, need, err := negentropy.NewSet(p.Local).Reconcile(context.Background(), ourLimit, len(p.Need),
			func(ctx context.Context, message []byte) ([]byte, error) {
				reply, err := respond(ctx, message)
				if (ourLimit > 0 && len(message) > ourLimit) || (theirLimit > 0 && len(reply) > theirLimit) {
					t.Fatalf("frames of %d and %d bytes", len(message), len(reply))
				}
				return reply, err
			})
		p.ExpectDifferences(t, have, need, err)
	})
}

func TestScatteredDifferencesInLargeSetsAreFoundThroughTheSmallestFrames(t *testing.T) {
	p := generate.NewSetPair(1, 100_000, 150, 150, 1<<20, 0)
	have, need, err := negentropy.NewSet(p.Local).Reconcile(t.Context(), negentropy.MinFrameLimit, 150, relay(p.Remote, negentropy.MinFrameLimit))
	p.ExpectDifferences(t, have, need, err)
}

func TestASetIsTheSameInAnyOrderAndWithRepeats(t *testing.T) {
	items := generate.NewSetPair(2, 1000, 0, 0, 100, 0).Local
	expected := negentropy.NewSet(slices.Clone(items)).Open()
	newestFirst := slices.SortedFunc(slices.Values(items), func(a, b negentropy.Item) int {
		return nostr.NewestFirst(&nostr.Event{ID: a.ID, CreatedAt: a.CreatedAt}, &nostr.Event{ID: b.ID, CreatedAt: b.CreatedAt})
	})
	oldestFirst := slices.Clone(newestFirst)
	slices.Reverse(oldestFirst)
	for name, input := range map[string][]negentropy.Item{"newest first": newestFirst, "oldest first": oldestFirst, "twice": slices.Concat(items, items)} {
		if set := negentropy.NewSet(input); set.Len() != len(items) || !bytes.Equal(set.Open(), expected) {
			t.Errorf("%s: a different set, of %d items", name, set.Len())
		}
	}
}

var malformed = map[string]string{
	"nothing":                   "",
	"no version":                "00",
	"a bound cut short":         "61 05",
	"a prefix cut short":        "61 05 04 aabb",
	"a prefix of 33 bytes":      "61 05 21" + strings.Repeat("aa", 33) + "00",
	"an unknown mode":           "61 00 00 03",
	"a fingerprint cut short":   "61 00 00 01 aabb",
	"2^63 ids":                  "61 00 00 02 81808080808080808000",
	"a number of 65 bits":       "61 82808080808080808000 00 00",
	"endless leading zeros":     "61" + strings.Repeat("80", 100) + "01 00 00",
	"times that add up to 2^64": "61 81ffffffffffffffff7f 00 00 05 00 00",
	"a range that runs back":    "61 05 01 bb 00 01 01 aa 00",
	"a fault past a full frame": "61 00 00 02 00 00 00 03",
}

func TestMalformedMessagesAreRefusedByBothSides(t *testing.T) {
	set := negentropy.NewSet(generate.NewSetPair(3, 200, 0, 0, 50, 0).Local)
	for name, text := range malformed {
		_, relayErr := set.Respond(unhex(text), negentropy.MinFrameLimit)
		_, _, _, initiatorErr := set.Continue(unhex(text), negentropy.MinFrameLimit)
		if !errors.Is(relayErr, negentropy.ErrMalformed) || !errors.Is(initiatorErr, negentropy.ErrMalformed) {
			t.Errorf("%s: errors %v and %v", name, relayErr, initiatorErr)
		}
	}
}

func TestAnotherVersionIsOfferedV1ByARelayAndEndsAnInitiator(t *testing.T) {
	set := negentropy.NewSet(nil)
	if reply, err := set.Respond(unhex("62 ffff"), 0); err != nil || !bytes.Equal(reply, unhex("61")) {
		t.Errorf("replied %x, %v", reply, err)
	}
	if _, _, _, err := set.Continue(unhex("60"), 0); !errors.Is(err, negentropy.ErrVersion) {
		t.Errorf("got %v", err)
	}
}

func TestAFrameLimitTooSmallForProgressIsRefused(t *testing.T) {
	if _, err := negentropy.NewSet(nil).Respond(unhex("61"), 100); err == nil || !strings.Contains(err.Error(), "frame limit") {
		t.Errorf("got %v", err)
	}
}

func TestReconcileGivesUp(t *testing.T) {
	p, broken := generate.NewSetPair(4, 100, 0, 11, 50, 0), errors.New("link down")
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for _, c := range []struct {
		ctx      context.Context
		relay    exchange
		expected error
	}{
		{t.Context(), relay(p.Remote, 0), negentropy.ErrTooMany},
		{cancelled, relay(p.Local, 0), context.Canceled},
		{t.Context(), func(context.Context, []byte) ([]byte, error) { return nil, broken }, broken},
		{t.Context(), func(context.Context, []byte) ([]byte, error) {
			return unhex("61 00 00 01" + strings.Repeat("ab", 16)), nil
		}, negentropy.ErrStalled},
	} {
		if _, _, err := negentropy.NewSet(slices.Clone(p.Local)).Reconcile(c.ctx, 0, 10, c.relay); !errors.Is(err, c.expected) {
			t.Errorf("got %v, expected %v", err, c.expected)
		}
	}
}

func FuzzMessage(f *testing.F) {
	p := generate.NewSetPair(5, 300, 40, 40, 30, 1)
	ours, theirs := negentropy.NewSet(p.Local), negentropy.NewSet(p.Remote)
	reply, _ := theirs.Respond(ours.Open(), negentropy.MinFrameLimit)
	f.Add(theirs.Open())
	f.Add(reply)
	for _, text := range malformed {
		f.Add(unhex(text))
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		reply, _ := ours.Respond(message, negentropy.MinFrameLimit)
		next, have, need, _ := ours.Continue(message, negentropy.MinFrameLimit)
		if len(have) > ours.Len() || len(need) > len(message)/32 {
			t.Fatalf("have %d and need %d", len(have), len(need))
		}
		for _, sent := range [][]byte{reply, next} {
			if _, err := theirs.Respond(sent, 0); sent != nil && (err != nil || len(sent) > negentropy.MinFrameLimit) {
				t.Fatalf("sent %d bytes, %x: %v", len(sent), sent, err)
			}
		}
	})
}

// newestFirst returns n items in a store's order, four to a second.
func newestFirst(n int) []negentropy.Item {
	items, random := make([]negentropy.Item, n), rand.NewChaCha8([32]byte{})
	for i := range items {
		items[i].CreatedAt = int64(1_700_000_000 - i/4)
		_, _ = random.Read(items[i].ID[:])
		binary.BigEndian.PutUint16(items[i].ID[:], uint16(i%4))
	}
	return items
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func BenchmarkOpenFiveMillion(b *testing.B) {
	var set *negentropy.Set
	before := liveHeap()
	for b.Loop() {
		b.StopTimer()
		items := newestFirst(5_000_000)
		b.StartTimer()
		set = negentropy.NewSet(items)
		set.Open()
	}
	b.ReportMetric((liveHeap()-before)/float64(set.Len()), "B/item")
}

func BenchmarkReconcileAHundredInAMillion(b *testing.B) {
	items, i := newestFirst(1_000_000), 0
	ours := negentropy.NewSet(slices.DeleteFunc(slices.Clone(items), func(negentropy.Item) bool { i++; return i%10_000 == 0 }))
	respond := relay(items, 60_000)
	for b.Loop() {
		if _, need, err := ours.Reconcile(b.Context(), 60_000, math.MaxInt, respond); err != nil || len(need) != 100 {
			b.Fatalf("need %d: %v", len(need), err)
		}
	}
}
