package harness

import (
	"context"
	"errors"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/testclient"
)

// Process is a perch child process on one data directory, across restarts. It is killed
// when the test ends. The test fails if it raced, panicked or exited unexpectedly.
type Process struct {
	Endpoint
	AdminAddr  string // host:port
	GossipAddr string // with --gossip-listen
	Admin      *testclient.HTTP
	DataDir    string
	// Flags are those of the next start. The harness adds --listen, --admin-listen,
	// --data, --rate-limit off and --drain-delay 0s unless they are among them.
	Flags []string
	// Env is added to the environment of the next start.
	Env []string

	tb        fixture.TB
	logPath   string
	logOffset int       // the log's length at the last start
	cmd       *exec.Cmd // nil while stopped
	exited    chan struct{}
}

// NewProcess returns a node that has not started, so that its data directory can be filled first.
func NewProcess(tb fixture.TB, flags ...string) *Process {
	directory := tb.TempDir()
	p := &Process{
		Endpoint: Endpoint{Addr: "127.0.0.1:0"}, AdminAddr: "127.0.0.1:0", DataDir: filepath.Join(directory, "data"), Flags: flags,
		tb: tb, logPath: filepath.Join(directory, "log"),
	}
	tb.Cleanup(func() {
		p.Kill()
		log := p.ReadLog()
		if strings.Contains(log, "DATA RACE") || strings.Contains(log, "panic") {
			tb.Errorf("node %s raced or panicked:\n%s", p.Addr, log)
		} else if tb.Failed() {
			tb.Logf("end of the log of node %s:\n%s", p.Addr, log[max(len(log)-4000, 0):])
		}
	})
	return p
}

// StartProcess returns a new node that is ready.
func StartProcess(tb fixture.TB, flags ...string) *Process {
	tb.Helper()
	return NewProcess(tb, flags...).Start()
}

// Start is Launch, and waits until /readyz returns 200.
func (p *Process) Start() *Process {
	p.tb.Helper()
	p.Launch()
	fixture.WaitUntil(p.tb, "the node is ready", p.IsReady)
	return p
}

var startupLinePattern = regexp.MustCompile(`msg(?:=|":")serving.*\n`)

// Launch runs `perch serve` on the ports of its previous run, and waits only until it listens.
func (p *Process) Launch() *Process {
	p.tb.Helper()
	p.Spawn(p.buildServeArgs()...)
	fixture.WaitUntil(p.tb, "the node listens", func() bool {
		hasExited := p.hasExited()
		log := p.ReadLog()[p.logOffset:]
		if startupLinePattern.MatchString(log) {
			return true
		}
		if hasExited {
			p.cmd = nil
			// Since the previous run, an outgoing connection may have been assigned the port.
			if !strings.Contains(log, "address already in use") {
				p.tb.Fatalf("node exited during startup:\n%s", log)
			}
			p.Spawn(p.buildServeArgs()...)
		}
		return false
	})
	p.Endpoint, p.AdminAddr = newEndpoint(p.tb, p.GetStartupField("listen")), p.GetStartupField("admin")
	p.Admin, p.GossipAddr = testclient.NewHTTP(p.tb, "http://"+p.AdminAddr), p.findStartupField("gossip")
	return p
}

func (p *Process) findStartupField(name string) string {
	line := startupLinePattern.FindString(p.ReadLog()[p.logOffset:])
	if match := regexp.MustCompile(`[ "]` + name + `(?:=|":")([^\s"]+)`).FindStringSubmatch(line); match != nil {
		return match[1]
	}
	return ""
}

// GetStartupField returns an attribute of the "serving" log line, in text or JSON format.
func (p *Process) GetStartupField(name string) string {
	p.tb.Helper()
	value := p.findStartupField(name)
	if value == "" {
		p.tb.Fatalf("the startup log line has no attribute %s", name)
	}
	return value
}

func (p *Process) buildServeArgs() []string {
	args := append([]string{"serve"}, p.Flags...)
	if i := slices.Index(args, "--gossip-listen"); i >= 0 && p.GossipAddr != "" && strings.HasSuffix(args[i+1], ":0") {
		args[i+1] = p.GossipAddr
	}
	for _, setting := range [][]string{
		{"--listen", p.Addr}, {"--admin-listen", p.AdminAddr}, {"--data", p.DataDir}, {"--rate-limit", "off"}, {"--drain-delay", "0s"},
	} {
		if !slices.Contains(args, setting[0]) {
			args = append(args, setting...)
		}
	}
	return args
}

// Spawn runs perch with exactly args, and does not wait.
func (p *Process) Spawn(args ...string) *Process {
	p.tb.Helper()
	if p.cmd != nil {
		p.tb.Fatalf("the process is already running")
	}
	log, err := os.OpenFile(p.logPath, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	fixture.Check(p.tb, err)
	defer log.Close()
	p.logOffset = len(p.ReadLog())
	cmd, exited := NewCommand(context.Background(), p.tb, args...), make(chan struct{})
	cmd.Stdout, cmd.Stderr, cmd.Env = log, log, append(cmd.Env, p.Env...)
	fixture.Check(p.tb, cmd.Start())
	go func() {
		defer close(exited)
		_ = cmd.Wait() // ExpectExit checks the exit status
	}()
	p.cmd, p.exited = cmd, exited
	return p
}

func (p *Process) hasExited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// PID returns the id of the running process.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal signals the running process.
func (p *Process) Signal(signal os.Signal) {
	p.tb.Helper()
	fixture.Check(p.tb, p.cmd.Process.Signal(signal))
}

// Reload sends SIGHUP, and waits until the node has applied its configuration.
func (p *Process) Reload() {
	p.tb.Helper()
	p.SignalAndWaitForLog(syscall.SIGHUP, "msg=reloaded")
}

// SignalAndWaitForLog returns the log output since the signal, once that contains substring.
func (p *Process) SignalAndWaitForLog(signal os.Signal, substring string) (log string) {
	p.tb.Helper()
	offset := len(p.ReadLog())
	p.Signal(signal)
	fixture.WaitUntil(p.tb, "the log contains "+substring, func() bool {
		log = p.ReadLog()[offset:]
		return strings.Contains(log, substring)
	})
	return log
}

// ExpectExit waits until the process exits, and asserts its exit code.
func (p *Process) ExpectExit(code int) {
	p.tb.Helper()
	select {
	case <-p.exited:
	case <-time.After(fixture.Timeout):
		p.tb.Errorf("node did not exit within %v", fixture.Timeout)
		p.Signal(syscall.SIGQUIT) // dumps its goroutines to the log
		<-p.exited
	}
	state := p.cmd.ProcessState
	if p.cmd = nil; state.ExitCode() != code {
		p.tb.Fatalf("node ended with %s, expected exit code %d:\n%s", state, code, p.ReadLog())
	}
}

// Stop sends SIGTERM and expects exit code 0.
func (p *Process) Stop() {
	p.tb.Helper()
	p.Signal(syscall.SIGTERM)
	p.ExpectExit(0)
}

// Kill sends SIGKILL, if the process is running, and waits until it exits.
func (p *Process) Kill() {
	p.tb.Helper()
	if p.cmd == nil {
		return
	}
	if p.hasExited() {
		p.tb.Errorf("node %s exited unexpectedly: %s", p.Addr, p.cmd.ProcessState)
	}
	_ = p.cmd.Process.Kill() // fails only if it has exited
	<-p.exited
	p.cmd = nil
}

// Restart stops the node if it is running, and starts it on the same ports and data directory.
func (p *Process) Restart() {
	p.tb.Helper()
	if p.cmd != nil {
		p.Stop()
	}
	p.Start()
}

// IsReady reports whether /readyz returns 200.
func (p *Process) IsReady() bool {
	response, err := p.HTTP.Try(http.MethodGet, "/readyz", "")
	return err == nil && response.Status == http.StatusOK
}

// ReadLog returns the output of all runs.
func (p *Process) ReadLog() string {
	log, _ := os.ReadFile(p.logPath) // absent before the first start
	return string(log)
}

// lazyMetrics have no series until their first increment.
var lazyMetrics = []string{"perch_archive_requests_total", "perch_cluster_peer_connected", "perch_refusals_total"}

// GetMetric returns the sum of the metric's series that have all the labels, each
// written as `cache="hit"`. It fails the test if the node has no such metric.
func (p *Process) GetMetric(name string, labels ...string) float64 {
	p.tb.Helper()
	sum, err := testclient.ScrapeMetric(p.Admin.URL, name, labels...)
	if !errors.Is(err, testclient.ErrNoMetric) || !slices.Contains(lazyMetrics, name) {
		fixture.Check(p.tb, err)
	}
	return sum
}
