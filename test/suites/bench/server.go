package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/harness"
	"github.com/perch/perch/test/suites/load"
)

const (
	perchName = "perch"
	floorName = "floor"

	startTimeout = 3 * time.Minute
	stopTimeout  = 30 * time.Second
)

var (
	errNoRelay = fmt.Errorf("%w: it needs -perch, -peer or -relay", errSkipped)
	errNoPerch = fmt.Errorf("%w: it needs -perch", errSkipped)
	errRunning = fmt.Errorf("%w: it needs a relay that -perch or -peer starts", errSkipped)
)

type role int

const (
	rolePerch role = iota
	rolePeer
	roleFloor
)

// relay is a program to measure: a command that starts it, or a process that runs already.
type relay struct {
	name    string
	role    role
	command []string // with {port}, {admin} and {dir} to fill in

	runningURL string
	runningPID int
}

func newPerchRelay(binary string, flags ...string) relay {
	return relay{name: perchName, role: rolePerch, command: append([]string{
		binary, "serve", "--listen", "127.0.0.1:{port}", "--admin-listen", "127.0.0.1:{admin}", "--data", "{dir}", "--rate-limit", "off",
	}, flags...)}
}

// server is one process of a relay, and its data.
type server struct {
	relay
	url, adminURL string
	pid           int
	startTime     time.Duration // until its first answer

	directory string   // holds its data and its log
	argv      []string // nil for one that was running already
	stop      func()
}

// start returns a server of the relay that is answering queries.
func (b *bench) start(r relay) (*server, error) {
	s := &server{relay: r, url: r.runningURL, pid: r.runningPID, stop: func() {}}
	b.servers = append(b.servers, s)
	if r.command == nil {
		release, err := b.placement.pinProcess(s.pid)
		if release != nil {
			s.stop = func() { s.stop = func() {}; release() }
		}
		return s, err
	}
	ports, err := b.findFreePorts(2)
	if err != nil {
		return nil, err
	}
	s.url, s.adminURL = "ws://127.0.0.1:"+ports[0], "http://127.0.0.1:"+ports[1]
	if s.directory, err = os.MkdirTemp(b.dir, ""); err != nil {
		return nil, err
	}
	data := filepath.Join(s.directory, "data")
	placeholders := strings.NewReplacer("{port}", ports[0], "{admin}", ports[1], "{dir}", data)
	for _, word := range r.command {
		s.argv = append(s.argv, placeholders.Replace(word))
	}
	if err := os.Mkdir(data, 0o700); err != nil {
		return nil, err
	}
	return s, b.launch(s)
}

func (b *bench) restart(s *server) error {
	if s.argv == nil {
		return errRunning
	}
	s.stop()
	return b.launch(s)
}

func (b *bench) launch(s *server) error {
	log, err := os.Create(filepath.Join(s.directory, "log"))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(s.argv[0], s.argv[1:]...)
	cmd.Stdout, cmd.Stderr, cmd.Env = log, log, harness.GetEnvironment()
	startedAt := time.Now()
	if err := b.placement.start(cmd); err != nil {
		return err
	}
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		_ = cmd.Wait() // a signal ends it, and its log records any other exit
	}()
	s.pid, s.stop = cmd.Process.Pid, func() { terminate(cmd.Process, exited) }

	for deadline := startedAt.Add(startTimeout); ; time.Sleep(time.Millisecond) {
		if err = b.probe(s); err == nil {
			s.startTime = time.Since(startedAt)
			return nil
		}
		select {
		case <-exited:
			err = errors.New(cmd.ProcessState.String())
		default:
			if b.ctx.Err() == nil && time.Now().Before(deadline) {
				continue
			}
		}
		s.stop()
		output, _ := os.ReadFile(log.Name())
		return fmt.Errorf("%s did not start: %w; its log ends %q", s.name, err, output[max(len(output)-400, 0):])
	}
}

func terminate(process *os.Process, exited <-chan struct{}) {
	_ = process.Signal(syscall.SIGTERM) // fails only if it has ended
	select {
	case <-exited:
	case <-time.After(stopTimeout):
		_ = process.Kill()
		<-exited
	}
}

// probe asks for an event that no relay has, and requires a complete answer: an edge gives one only after reaching its archive.
func (b *bench) probe(s *server) error {
	conn, err := load.Dial(b.ctx, s.url, load.Options{Buffer: 4096})
	if err != nil {
		return err
	}
	defer conn.Close()
	answer, err := conn.RunQuery(&load.Query{JSON: nostr.ByIDs(nostr.ID{1}).String(), Label: formatSizeLabel(0, 0)})
	if err == nil && answer.Incomplete {
		return errIncomplete
	}
	return err
}

// discard stops the server and deletes its data.
func (s *server) discard() {
	s.stop()
	if s.directory != "" {
		os.RemoveAll(s.directory)
	}
}

// findFreePorts returns ports that the run has not used, below those that the kernel
// could assign to another program before a server has bound them.
func (b *bench) findFreePorts(n int) (ports []string, err error) {
	const first, count = 20_000, 12_000
	for ; len(ports) < n; b.portsTried++ {
		if b.portsTried == count {
			return nil, fmt.Errorf("no port is free from %d to %d", first, first+count-1)
		}
		port := strconv.Itoa(first + (os.Getpid()*100+b.portsTried)%count) // so that concurrent runs rarely collide
		if l, err := net.Listen("tcp", "127.0.0.1:"+port); err == nil {
			l.Close()
			ports = append(ports, port)
		}
	}
	return ports, nil
}
