package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"strconv"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

const (
	// gcPercent suits a heap that is mostly long-lived events.
	gcPercent = 25
	// minReserve is kept from the runtime for the program itself, sockets and overshoot.
	minReserve = 88 << 20
	// minHeadroom is the garbage allowed between collections of a small heap.
	minHeadroom = 16 << 20
	// maxGCPercent makes the runtime's least heap, 4 MiB at 100, minHeadroom.
	maxGCPercent = 400
)

// limitMemory sets up the garbage collector, and returns the memory allowed:
// the least of GOMEMLIMIT, the cgroup's limit and the machine's memory.
func limitMemory() (int64, error) {
	allowed, err := memlimit.FromSystem()
	if err != nil {
		return 0, fmt.Errorf("reading the size of memory: %w", err)
	}
	if limit, err := memlimit.FromCgroup(); err == nil {
		allowed = min(allowed, limit)
	}
	allowed = min(allowed, uint64(debug.SetMemoryLimit(-1)))
	debug.SetMemoryLimit(int64(allowed - min(max(allowed/10, minReserve), allowed/2)))
	if os.Getenv("GOGC") == "" {
		tuneGC(0)
	}
	return int64(allowed), nil
}

// tuneGC sets the GC percent for the live heap, now and after every collection.
func tuneGC(current int) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	percent := computeGCPercent(live[0].Value.Uint64())
	if percent != current { // setting it stops the world
		debug.SetGCPercent(percent)
	}
	runtime.AddCleanup(new(*byte), tuneGC, percent)
}

func computeGCPercent(liveBytes uint64) int {
	percent := 100 * minHeadroom / max(liveBytes, 1)
	return int(min(max(percent/10*10, gcPercent), maxGCPercent))
}

var (
	unifiedGroup = regexp.MustCompile(`(?m)^0::(.*)$`)
	socketStat   = regexp.MustCompile(`(?m)^sock (\d+)$`)
)

// newSocketMemoryReader returns a gauge of the socket buffers that the process's cgroup is
// charged for, which can end it as its heap can. Only cgroup v2 has one.
func newSocketMemoryReader(root string) func() int64 {
	groups, _ := os.ReadFile(filepath.Join(root, "proc/self/cgroup"))
	group := unifiedGroup.FindSubmatch(groups)
	if group == nil {
		return nil
	}
	path := filepath.Join(root, "sys/fs/cgroup", string(group[1]), "memory.stat")
	return func() (bytes int64) {
		stats, _ := os.ReadFile(path)
		if found := socketStat.FindSubmatch(stats); found != nil {
			bytes, _ = strconv.ParseInt(string(found[1]), 10, 64)
		}
		return bytes
	}
}
