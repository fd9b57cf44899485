//go:build !linux

package harness

import "os/exec"

func setParentDeathSignal(*exec.Cmd) {}
