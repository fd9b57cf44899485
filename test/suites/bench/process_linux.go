package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// placement divides the cores that this process may use between the relays and the load.
type placement struct {
	relays, load unix.CPUSet
	shared       bool
}

// newPlacement gives the relays that many cores, and moves this process to the rest.
func newPlacement(cores int) (*placement, error) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, err
	}
	if allowed.Count() < cores {
		return nil, fmt.Errorf("-cores %d: there are only %d", cores, allowed.Count())
	}
	p := &placement{load: allowed, shared: allowed.Count() == cores}
	for cpu := 0; p.relays.Count() < cores; cpu++ {
		if allowed.IsSet(cpu) {
			p.relays.Set(cpu)
			if !p.shared {
				p.load.Clear(cpu)
			}
		}
	}
	runtime.GOMAXPROCS(p.load.Count())
	return p, pinThreads(os.Getpid(), &p.load)
}

func (p *placement) String() string {
	if p.shared {
		return fmt.Sprintf("cores shared by the relay and the load: %d", p.relays.Count())
	}
	return fmt.Sprintf("cores for the relay: %d, for the load: %d", p.relays.Count(), p.load.Count())
}

// start runs the command on the relays' cores from its first instruction, when runtimes size themselves.
func (p *placement) start(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	// A child inherits the affinity of the thread that makes it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.SchedSetaffinity(0, &p.relays); err != nil {
		return err
	}
	return errors.Join(cmd.Start(), unix.SchedSetaffinity(0, &p.load))
}

// pinProcess moves a running process to the relays' cores, until release is called.
func (p *placement) pinProcess(pid int) (release func(), err error) {
	var before unix.CPUSet
	if err := unix.SchedGetaffinity(pid, &before); err != nil {
		return nil, fmt.Errorf("process %d: %w", pid, err)
	}
	return func() { _ = pinThreads(pid, &before) }, pinThreads(pid, &p.relays) // it may have ended by then
}

func pinThreads(pid int, cpus *unix.CPUSet) error {
	threads, err := procfs.AllThreads(pid)
	if err != nil {
		return err
	}
	for _, thread := range threads {
		if err := unix.SchedSetaffinity(thread.PID, cpus); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("pinning process %d: %w", pid, err)
		}
	}
	return nil
}

// readCPUTime returns the CPU time of all threads of pid, including exited ones. The
// figures in /proc move in steps of 10 ms, so it reads the clock that
// clock_getcpuclockid(3) names.
func readCPUTime(pid int) (time.Duration, error) {
	const scheduledTime = 2
	var used unix.Timespec
	if err := unix.ClockGettime(int32(^pid<<3|scheduledTime), &used); err != nil {
		return 0, fmt.Errorf("reading the CPU time of process %d: %w", pid, err)
	}
	return time.Duration(used.Nano()), nil
}

func readResidentBytes(pid int) (float64, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return 0, err
	}
	status, err := process.NewStatus()
	return float64(status.VmRSS), err
}

func readProcessorName() string {
	if fs, err := procfs.NewDefaultFS(); err == nil {
		if cpus, err := fs.CPUInfo(); err == nil && len(cpus) > 0 && cpus[0].ModelName != "" {
			return cpus[0].ModelName
		}
	}
	return runtime.GOARCH
}
