package harness

import (
	"os/exec"
	"syscall"
)

// setParentDeathSignal keeps a test that panics or times out from leaving nodes behind.
func setParentDeathSignal(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
