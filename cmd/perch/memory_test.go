package main

import (
	"os"
	"testing"
	"testing/fstest"

	"github.com/perch/perch/test/fixture"
)

func TestSocketMemoryIsReadFromTheProcessOwnCgroup(t *testing.T) {
	root := t.TempDir()
	if newSocketMemoryReader(root) != nil {
		t.Error("there is a gauge without a cgroup")
	}
	fixture.Check(t, os.CopyFS(root, fstest.MapFS{
		"proc/self/cgroup":                                     {Data: []byte("1:name=systemd:/other\n0::/system.slice/perch.service\n")},
		"sys/fs/cgroup/memory.stat":                            {Data: []byte("sock 1\n")},
		"sys/fs/cgroup/system.slice/perch.service/memory.stat": {Data: []byte("anon 900\nsock 4096\nsock_throttled 2\n")},
	}))
	if got := newSocketMemoryReader(root)(); got != 4096 {
		t.Errorf("got %d bytes", got)
	}
}
