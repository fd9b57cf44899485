package budget

import (
	"log/slog"
	"runtime"
	"runtime/debug"
	"testing"
	"testing/synctest"
	"time"

	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/test/fixture"
)

func TestGarbageUpToTheLimitIsNotInUse(t *testing.T) {
	const garbage = 256 << 20
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	runtime.GC()
	before, _ := ReadRuntimeMemory()
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(before + garbage + garbage/4))
	runtime.KeepAlive(make([]byte, garbage))
	if after, _ := ReadRuntimeMemory(); after-before > garbage/4 {
		t.Errorf("%d bytes of garbage showed as %d in use", garbage, after-before)
	}
}

func TestTheRuntimeReportsWhatIsKeptAndNotWhatIsGarbage(t *testing.T) {
	const size = 256 << 20 // far more than other tests leave behind
	used := func() int64 {
		runtime.GC()
		bytes, limit := ReadRuntimeMemory()
		if limit != debug.SetMemoryLimit(-1) {
			t.Errorf("the limit is reported as %d", limit)
		}
		return bytes
	}
	kept := make([]byte, size)
	with := used()
	runtime.KeepAlive(kept)
	if freed := with - used(); freed < size*3/4 || freed > size*5/4 {
		t.Errorf("letting go of %d bytes showed as %d", size, freed)
	}
}

type fixedCache struct{}

func (fixedCache) GetUsedBytes() int64               { return 0 }
func (fixedCache) ShrinkBudget(int64, float64) int64 { return 0 }

func TestTheRootBudgetBindsOnlyWhileMemoryIsShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		memory := fixture.NewMemory(fixture.MemoryAmple)
		monitor := NewMonitor(Config{ReadMemory: memory.Read, Now: time.Now, Log: slog.New(slog.DiscardHandler), Refusals: refusal.NewRecorder(nil)})
		go monitor.Run(t.Context(), fixedCache{})
		class := New(monitor.Root(), 10*fixture.MemoryLimit)
		for _, used := range []int64{fixture.MemoryAmple, fixture.MemoryShort, fixture.MemoryAmple} {
			memory.Store(used)
			time.Sleep(time.Second)
			if granted := class.TryReserve(2 * fixture.MemoryLimit); granted != (used == fixture.MemoryAmple) {
				t.Errorf("with %d bytes in use, TryReserve returned %v", used, granted)
			}
		}
	})
}
