package main

import (
	"syscall"
	"testing"

	"github.com/perch/perch/test/harness"
)

const testKey = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"

// newProcess returns a child process in which the test binary acts as perch.
func newProcess(t *testing.T, flags ...string) *harness.Process {
	p := harness.NewProcess(t, flags...)
	p.Env = []string{asCommand + "=1", "GOMEMLIMIT=300MiB"}
	return p
}

func startNode(t *testing.T, flags ...string) *harness.Process {
	t.Helper()
	return newProcess(t, flags...).Start()
}

// reloadWithError returns the log output of a reload that fails.
func reloadWithError(node *harness.Process) string {
	return node.SignalAndWaitForLog(syscall.SIGHUP, "reload failed")
}

func getRelayInfo(node *harness.Process) string {
	return node.HTTP.Get("/", "Accept", "application/nostr+json").Body
}
