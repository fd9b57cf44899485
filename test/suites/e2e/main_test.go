// Package e2e tests the perch binary through real processes, sockets and stock clients.
package e2e

import (
	"os"
	"testing"

	"github.com/perch/perch/test/harness"
)

func TestMain(m *testing.M) { os.Exit(harness.Main(m)) }
