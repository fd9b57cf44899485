package verify

import (
	"encoding/csv"
	"encoding/hex"
	"fmt"
	"math/big"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/consensys/gnark-crypto/ecc/secp256k1/fp"
	"github.com/consensys/gnark-crypto/ecc/secp256k1/fr"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
)

// signed returns events whose authors are drawn from 5,000 with Zipf popularity.
func signed(n int) []*nostr.Event {
	popularity := rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.01, 1, 4999)
	events := make([]*nostr.Event, n)
	for i := range events {
		events[i] = fixture.Event(fixture.Key(int(popularity.Uint64())), 1, int64(i), "")
	}
	return events
}

// claim holds the inputs of a signature check, for tests to alter.
type claim struct {
	key       nostr.PubKey
	message   nostr.ID
	signature [64]byte
}

// carrying returns an event that makes the claim, whatever its id ought to be.
func carrying(c claim) *nostr.Event {
	e := nostr.Draft{}.Unsigned(c.key)
	e.ID = c.message
	e.JSON = strings.Replace(e.JSON, strings.Repeat("0", 128), hex.EncodeToString(c.signature[:]), 1)
	return e
}

func altered(e *nostr.Event, alter func(*claim)) *nostr.Event {
	c := claim{e.PubKey, e.ID, e.Signature()}
	alter(&c)
	return carrying(c)
}

// shifted adds to s, which leaves a signature that only the equation can refuse.
func shifted(e *nostr.Event, by int64) *nostr.Event {
	return altered(e, func(c *claim) {
		s := new(big.Int).SetBytes(c.signature[32:])
		s.Add(s, big.NewInt(by)).Mod(s, fr.Modulus()).FillBytes(c.signature[32:])
	})
}

// checked returns the working state that checking the events leaves.
func checked(v *Verifier, events []*nostr.Event) *batch {
	b := v.batches.New().(*batch)
	b.events, b.valid = events, make([]bool, len(events))
	v.check(b)
	return b
}

func refused(valid []bool) (indexes []int) {
	for i, ok := range valid {
		if !ok {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

func TestPublishedVectorsGetTheirVerdictAloneAndInABatch(t *testing.T) {
	file, err := os.Open(fixture.RealData(t, "bip340.csv"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	rows, err := csv.NewReader(file).ReadAll()
	if err != nil {
		t.Fatal(err)
	}
	company, tried := signed(20), 0
	for _, row := range rows[1:] {
		raw, _ := hex.DecodeString(row[2] + row[4] + row[5])
		if len(raw) != 128 { // Nostr signs only 32-byte messages
			continue
		}
		tried++
		e := carrying(claim{nostr.PubKey(raw), nostr.ID(raw[32:]), [64]byte(raw[64:])})
		for _, others := range []int{0, minBatch, len(company)} {
			var expected []int
			if row[6] != "TRUE" {
				expected = []int{others}
			}
			if got := refused(New().Batch(append(company[:others:others], e))); !slices.Equal(got, expected) {
				t.Errorf("vector %s (%s) after %d others: refused %v, expected %v", row[0], row[7], others, got, expected)
			}
		}
	}
	if tried != 15 {
		t.Errorf("tried %d vectors, expected 15", tried)
	}
}

func TestRealEventsVerifyAndAForgeryInEachChunkIsRefusedAlone(t *testing.T) {
	events := fixture.RealEvents(t)
	events = slices.Concat(events, events)[:maxBatch+100]
	expected := []int{7, maxBatch + 50}
	for _, i := range expected {
		events[i] = shifted(events[i], 1)
	}
	if got := refused(New().Batch(events)); !slices.Equal(got, expected) {
		t.Errorf("refused %v, expected %v", got, expected)
	}
}

func TestBatchesAgreeWithBtcec(t *testing.T) {
	v, pool := New(), signed(64)
	faults := []func(*claim){
		func(c *claim) { c.message[0] ^= 1 },
		func(c *claim) { c.key[31] ^= 1 }, // off the curve half the time, as is the next
		func(c *claim) { c.signature[31] ^= 1 },
		func(c *claim) { c.signature[63] ^= 1 },
		func(c *claim) { c.key = pool[0].PubKey },
		func(c *claim) { c.key = nostr.PubKey{} },
		func(c *claim) { c.signature = [64]byte{} },
		func(c *claim) { clear(c.signature[32:]) },
		func(c *claim) { fr.Modulus().FillBytes(c.signature[32:]) },
		func(c *claim) { fp.Modulus().FillBytes(c.signature[:32]) },
		func(c *claim) { new(big.Int).Add(fp.Modulus(), big.NewInt(1)).FillBytes(c.key[:]) },
	}
	rapid.Check(t, func(t *rapid.T) {
		events := rapid.SliceOfN(rapid.SampledFrom(pool), rapid.IntRange(0, 40).Draw(t, "size"), 60).Draw(t, "events")
		expected := slices.Repeat([]bool{true}, len(events))
		for range rapid.IntRange(0, len(events)).Draw(t, "faults") {
			i := rapid.IntRange(0, len(events)-1).Draw(t, "at")
			events[i] = altered(events[i], faults[rapid.IntRange(0, len(faults)-1).Draw(t, "fault")])
			expected[i] = events[i].Verify()
		}
		v.isInFallback.Store(rapid.Bool().Draw(t, "wary"))
		if got := v.Batch(events); !slices.Equal(got, expected) {
			t.Fatalf("refused %v, but btcec refuses %v", refused(got), refused(expected))
		}
	})
}

func TestErrorsThatWouldCancelAreBothRefused(t *testing.T) {
	v, pool := New(), signed(32)
	for _, pair := range [][]int{{0, 1}, {0, 31}, {15, 16}} {
		for _, second := range []*nostr.Event{pool[pair[0]], pool[pair[1]]} {
			events := slices.Clone(pool)
			events[pair[0]], events[pair[1]] = shifted(pool[pair[0]], 5), shifted(second, -5)
			if got := refused(v.Batch(events)); !slices.Equal(got, pair) {
				t.Errorf("refused %v, expected %v", got, pair)
			}
		}
	}
}

// No signature that can be found has an s or r small enough to be written a second way, so the
// range checks are tested on their own.
func TestValuesOutOfRangeAreNotReduced(t *testing.T) {
	one := big.NewInt(1) // 1 is the x coordinate of a point
	for _, c := range []struct {
		r, s     *big.Int
		expected bool
	}{
		{one, one, true},
		{new(big.Int).Add(fp.Modulus(), one), one, false},
		{one, new(big.Int).Add(fr.Modulus(), one), false},
	} {
		var signature [64]byte
		c.r.FillBytes(signature[:32])
		c.s.FillBytes(signature[32:])
		if got := new(equation).set(carrying(claim{signature: signature})); got != c.expected {
			t.Errorf("r=%x s=%x: taken is %t", c.r, c.s, got)
		}
	}
}

// btcec would hide a sum that is never zero, by judging every signature itself.
func TestGoodSignaturesAreSettledByTheirSum(t *testing.T) {
	v, events := New(), signed(300)
	for _, events := range [][]*nostr.Event{events, slices.Repeat(events[:1], 300)} {
		b := checked(v, events)
		if sum := b.sum(b.equations); len(b.equations) != len(events) || !isZero(&sum) {
			t.Errorf("%d equations of %d sum to %v", len(b.equations), len(events), &sum)
		}
	}
}

func TestAStreamOfBadSignaturesIsNotSummedAndGoodOnesAfterItAre(t *testing.T) {
	v, good := New(), signed(100)
	bad := slices.Repeat([]*nostr.Event{shifted(good[0], 1)}, 20)
	v.Batch(bad)
	if got := len(checked(v, bad).equations); got != 0 {
		t.Errorf("summed %d of the bad", got)
	}
	if got := len(checked(v, good).equations); got != len(good)-recoveryRunLength {
		t.Errorf("summed %d of the first good batch", got)
	}
	v.Batch(good)
	if got := len(checked(v, good).equations); got != len(good) {
		t.Errorf("summed %d of the next good batch", got)
	}
}

func TestConcurrentBatchesDoNotMix(t *testing.T) {
	v, pool := New(), signed(60)
	var group sync.WaitGroup
	for bad := range 8 {
		group.Go(func() {
			events := slices.Clone(pool)
			events[bad] = shifted(events[bad], 1)
			if got := refused(v.Batch(events)); !slices.Equal(got, []int{bad}) {
				t.Errorf("refused %v, expected only %d", got, bad)
			}
		})
	}
	group.Wait()
}

// BenchmarkBatch reports CPU time per event as a share of one btcec verification's. The two take
// turns, so that a busy machine slows both.
func BenchmarkBatch(b *testing.B) {
	pool := signed(4096)
	for _, c := range []struct{ size, bad int }{
		{1, 0}, {2, 0}, {3, 0}, {4, 0}, {16, 0}, {64, 0}, {128, 0}, {256, 0}, {1024, 0},
		{16, 1}, {16, 16}, {128, 1}, {128, 13}, {128, 128}, {1024, 1}, {1024, 10}, {1024, 100}, {1024, 512}, {1024, 1024},
	} {
		b.Run(fmt.Sprintf("size=%d/bad=%d", c.size, c.bad), func(b *testing.B) {
			v, events, random := New(), slices.Clone(pool), rand.New(rand.NewPCG(3, 4))
			v.Batch(pool)
			batches := slices.Collect(slices.Chunk(events[:len(events)/c.size*c.size], c.size))
			for _, batch := range batches {
				for _, i := range random.Perm(c.size)[:c.bad] {
					batch[i] = shifted(batch[i], 1)
				}
			}
			var batched, single float64
			singles := c.size/8 + 1
			for i := 0; b.Loop(); i++ {
				start := cpuNanoseconds(b)
				if got := len(refused(v.Batch(batches[i%len(batches)]))); got != c.bad {
					b.Fatalf("refused %d", got)
				}
				middle := cpuNanoseconds(b)
				for _, e := range batches[i%len(batches)][:singles] {
					e.Verify()
				}
				batched += (middle - start) / float64(c.size)
				single += (cpuNanoseconds(b) - middle) / float64(singles)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(batched/float64(b.N), "cpu-ns/event")
			b.ReportMetric(batched/single, "btcec/event")
		})
	}
}

func cpuNanoseconds(b *testing.B) float64 {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now); err != nil {
		b.Fatal(err)
	}
	return float64(now.Nano())
}
