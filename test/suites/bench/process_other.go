//go:build !linux

package main

import (
	"errors"
	"os/exec"
	"runtime"
	"time"
)

var errNeedsLinux = errors.New("pinning a relay and reading its CPU time need Linux")

type placement struct{}

func newPlacement(int) (*placement, error)        { return nil, errNeedsLinux }
func (*placement) String() string                 { return "" }
func (*placement) start(*exec.Cmd) error          { return errNeedsLinux }
func (*placement) pinProcess(int) (func(), error) { return nil, errNeedsLinux }
func readCPUTime(int) (time.Duration, error)      { return 0, errNeedsLinux }
func readResidentBytes(int) (float64, error)      { return 0, errNeedsLinux }
func readProcessorName() string                   { return runtime.GOARCH }
