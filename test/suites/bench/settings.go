package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/perch/perch/test/suites/load"
)

type settings struct {
	perch   string  // the binary
	relays  []relay // perch first
	archive string
	only    []string

	events, connections, runs, cores int
	edges                            []int
	time                             time.Duration

	visit visitSettings
}

func parseSettings(args []string, usage io.Writer) (*settings, error) {
	s := &settings{}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(usage)
	flags.StringVar(&s.perch, "perch", "", "the perch `binary` to start and measure")
	flags.Func("peer", "`NAME=COMMAND` starts another relay, in the command's own process, on 127.0.0.1:{port} with its data in {dir}; repeatable", s.addPeer)
	flags.Func("relay", "`NAME=URL,PID` of a relay that is running, and empty: it will be filled with generated events; repeatable", s.addRunning)
	flags.StringVar(&s.archive, "archive", perchName, "the `name` of the relay that is the edges' archive")
	only := flags.String("only", coreGroup, "the `rows` to measure, separated by commas:\n"+formatRowNames())
	flags.IntVar(&s.events, "events", 100_000, "events in each relay")
	flags.IntVar(&s.connections, "connections", 10_000, "connections held open")
	flags.IntVar(&s.runs, "runs", 3, "runs behind each median")
	flags.IntVar(&s.cores, "cores", 1, "cores for the relays; the load takes the rest, or shares them if none is left")
	edges := flags.String("edges", "1,3", "`sizes` of the clusters in the rows offload and visits")
	flags.DurationVar(&s.time, "time", 500*time.Millisecond, "length of one run of queries; a run of fan-out is four times as long")
	s.visit.registerFlags(flags)
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	if flags.NArg() > 0 {
		return nil, fmt.Errorf("%q is not a flag; rows are chosen with -only", flags.Arg(0))
	}
	if s.perch != "" {
		s.relays = slices.Insert(s.relays, 0, newPerchRelay(s.perch))
	}
	s.only = strings.Split(*only, ",")
	return s, errors.Join(s.setEdges(*edges), s.checkNames(), checkRowNames(s.only), s.visit.validate(),
		checkRange("events", s.events, 1000, 5_000_000),
		checkRange("connections", s.connections, 100, 25_000),
		checkRange("runs", s.runs, 1, 25),
		checkRange("cores", s.cores, 1, 64),
		checkRange("time", s.time, 10*time.Millisecond, 30*time.Second))
}

func checkRange[T int | float64 | time.Duration](name string, value, minimum, maximum T) error {
	if isWithin := value >= minimum && value <= maximum; !isWithin { // also rejects NaN
		return fmt.Errorf("-%s %v is outside %v to %v", name, value, minimum, maximum)
	}
	return nil
}

func (s *settings) setEdges(list string) error {
	for size := range strings.SplitSeq(list, ",") {
		n, err := strconv.Atoi(size)
		if err != nil {
			return fmt.Errorf("-edges: %q is not a number", size)
		}
		if err := checkRange("edges", n, 1, 32); err != nil {
			return err
		}
		s.edges = append(s.edges, n)
	}
	return nil
}

func (s *settings) checkNames() error {
	usedNames := map[string]bool{floorName: true}
	for _, r := range s.relays {
		if r.name == "" || usedNames[r.name] {
			return fmt.Errorf("the name %q is empty or taken", r.name)
		}
		usedNames[r.name] = true
	}
	if s.archive == floorName || (!usedNames[s.archive] && s.archive != perchName) {
		return fmt.Errorf("-archive %q names none of the relays", s.archive)
	}
	return nil
}

func (s *settings) addPeer(value string) error {
	name, command, _ := strings.Cut(value, "=")
	if !strings.Contains(command, "{port}") {
		return errors.New("expected NAME=COMMAND, with {port} in the command")
	}
	s.relays = append(s.relays, relay{name: name, role: rolePeer, command: strings.Fields(command)})
	return nil
}

func (s *settings) addRunning(value string) error {
	name, rest, _ := strings.Cut(value, "=")
	url, process, _ := strings.Cut(rest, ",")
	pid, err := strconv.Atoi(process)
	if err != nil || pid <= 1 {
		return errors.New("expected NAME=URL,PID")
	}
	s.relays = append(s.relays, relay{name: name, role: rolePeer, runningURL: url, runningPID: pid})
	return load.CheckURL(url)
}
