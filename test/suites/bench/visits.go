package main

import (
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/suites/load"
	"github.com/perch/perch/test/suites/visit"
	"github.com/perch/perch/test/workload"
)

const minScale = 0.002

// visitSettings holds the flags of the row "visits".
type visitSettings struct {
	seed                         uint64
	scale, rate, cacheShare      float64
	roundTrip, maxAge, thinkTime time.Duration
	clients, edgeFlags           string
	maxConcurrency               int
	mix                          visit.Mix
}

func (s *visitSettings) registerFlags(flags *flag.FlagSet) {
	flags.Uint64Var(&s.seed, "seed", 1, "visits: seed of the data and of the visits")
	flags.Float64Var(&s.scale, "scale", 1, "visits: size of the data; 1 is 10,000 users and 235 MB")
	flags.Float64Var(&s.rate, "visit-rate", 20, "visits: arrivals per second")
	flags.IntVar(&s.maxConcurrency, "max-visits", 2000, "visits: maximum in progress; further arrivals wait")
	flags.Float64Var(&s.cacheShare, "cache-share", 0.1, "visits: each edge's --cache-size, as a fraction of the data")
	flags.DurationVar(&s.roundTrip, "round-trip", 100*time.Millisecond, "visits: round-trip time to the archive")
	flags.DurationVar(&s.maxAge, "max-age", 45*time.Second, "visits: the edges' --max-age, and the duration of both the warm-up and the measurement")
	flags.DurationVar(&s.thinkTime, "think-time", time.Second, "visits: mean pause before each user action")
	flags.StringVar(&s.clients, "clients", visit.GenericClient, "visits: client profiles as `NAME[=WEIGHT],...`, from "+strings.Join(visit.ListClients(), ", "))
	flags.StringVar(&s.edgeFlags, "edge-flags", "", "visits: additional `flags` for each edge, separated by spaces")
}

func (s *visitSettings) validate() (err error) {
	if s.mix, err = visit.ParseMix(s.clients); err != nil {
		return fmt.Errorf("-clients: %w", err)
	}
	return errors.Join(
		checkRange("scale", s.scale, minScale, 10),
		checkRange("visit-rate", s.rate, 0.1, 1000),
		checkRange("max-visits", s.maxConcurrency, 1, 10_000),
		checkRange("cache-share", s.cacheShare, 0.001, 100),
		checkRange("round-trip", s.roundTrip, time.Millisecond, 2*time.Second),
		checkRange("max-age", s.maxAge, time.Second, time.Hour),
		checkRange("think-time", s.thinkTime, 0, time.Minute))
}

// visitBench runs the same visits directly and through each size of cluster.
type visitBench struct {
	*bench
	config    visit.Config
	events    []*nostr.Event
	dataBytes int
}

// resourceUsage holds cumulative counters.
type resourceUsage struct {
	readAt                       time.Time
	archiveCPU, edgeCPU, loadCPU time.Duration
	requestCount, byteCount      int64
}

// visitRun is the outcome for one size of cluster.
type visitRun struct {
	*visit.Result
	start, end resourceUsage
	edgeCount  int // 0 for direct
}

func (b *bench) measureVisits(totals *table) error {
	if b.perch == "" {
		return errNoPerch
	}
	v, err := newVisitBench(b)
	if err != nil {
		return err
	}
	s := &b.visit
	fmt.Fprintf(b.report, "\nVisits: archive %s with %s events (%s), round trip %v, %v visits per second, clients %s, seed %d, --max-age %v, cache share %v; one run.\n",
		b.archive, humanize.Comma(int64(len(v.events))), humanize.Bytes(uint64(v.dataBytes)), s.roundTrip, s.rate, s.clients, s.seed, s.maxAge, s.cacheShare)
	var direct *visitRun
	for _, edgeCount := range slices.Concat([]int{0}, b.edges) {
		run, err := v.runVisits(edgeCount)
		if err != nil {
			return fmt.Errorf("%s: %w", formatTarget(edgeCount), err)
		}
		if edgeCount == 0 {
			direct = run
		}
		run.addTotals(totals, direct, s.roundTrip)
		run.buildShapeTable(direct, s.roundTrip).print(b.report)
	}
	return nil
}

func newVisitBench(b *bench) (*visitBench, error) {
	s := &b.visit
	visitCount := int(math.Ceil(s.rate * s.maxAge.Seconds()))
	v := &visitBench{bench: b, config: visit.Config{
		Population: workload.NewPopulation(s.seed, s.scale), Newest: newWorkloadConfig(s.seed, 0).Newest,
		Seed: s.seed, Mix: s.mix, Rate: s.rate, ThinkTime: s.thinkTime,
		MaxConcurrency: s.maxConcurrency, WarmUpCount: visitCount, MeasuredCount: visitCount,
	}}
	// The hash of the smallest data set changes whenever the generator or the month does.
	version := sha256.New()
	for e := range workload.NewPopulation(s.seed, minScale).StreamMonth(v.config.Newest) {
		_, _ = io.WriteString(version, e.JSON) // a hash never fails
	}
	startedAt := time.Now()
	path, err := cacheEvents(fmt.Sprintf("visits-seed%d-scale%v", s.seed, s.scale), nostr.ID(version.Sum(nil)), v.config.Population.StreamMonth(v.config.Newest))
	if err != nil {
		return nil, err
	}
	v.events, err = readEvents(path)
	for _, e := range v.events {
		v.dataBytes += len(e.JSON)
	}
	v.logDuration("preparing "+path, startedAt)
	return v, err
}

func (v *visitBench) logDuration(step string, startedAt time.Time) {
	fmt.Fprintf(v.progress, "visits: %s took %v\n", step, time.Since(startedAt).Round(100*time.Millisecond))
}

// runVisits starts a new archive, so that no run reads the writes of another.
// An archive that was already running is filled only for the direct run, which is the first.
func (v *visitBench) runVisits(edgeCount int) (*visitRun, error) {
	archive, err := v.start(v.relays[slices.IndexFunc(v.relays, func(r relay) bool { return r.name == v.archive })])
	if err != nil {
		return nil, err
	}
	defer archive.discard()
	if archive.command != nil || edgeCount == 0 {
		startedAt := time.Now()
		if err := publish(v.ctx, archive, v.events); err != nil {
			return nil, fmt.Errorf("filling %s: %w", archive.name, err)
		}
		v.logDuration("filling "+archive.name, startedAt)
	}
	proxy, err := load.StartProxy(archive.url, v.visit.roundTrip)
	if err != nil {
		return nil, err
	}
	defer proxy.Close()
	edges, err := v.startCluster(edgeCount, append([]string{
		"--archive", proxy.URL, "--archive-auth-url", archive.url, "--data", "none", "--max-age", v.visit.maxAge.String(),
		"--cache-size", strconv.Itoa(int(v.visit.cacheShare * float64(v.dataBytes))),
	}, strings.Fields(v.visit.edgeFlags)...)...)
	defer edges.discard()
	if err != nil {
		return nil, err
	}
	target := visit.Target{AuthURL: archive.url}
	for _, edge := range edges {
		target.URLs = append(target.URLs, edge.url)
	}
	if edgeCount == 0 {
		target.URLs = []string{proxy.URL}
	}

	defer v.logDuration(formatTarget(edgeCount), time.Now())
	run := &visitRun{edgeCount: edgeCount}
	var startErr, endErr error
	run.Result, err = visit.Run(v.ctx, v.config, target,
		func() { run.start, startErr = readUsage(archive, proxy, edges) },
		func() { run.end, endErr = readUsage(archive, proxy, edges) })
	return run, errors.Join(err, startErr, endErr)
}

func readUsage(archive *server, proxy *load.Proxy, edges cluster) (usage resourceUsage, err error) {
	getCPUTime := func(pid int) time.Duration {
		used, readErr := readCPUTime(pid)
		err = errors.Join(err, readErr)
		return used
	}
	usage = resourceUsage{
		readAt: time.Now(), archiveCPU: getCPUTime(archive.pid), loadCPU: getCPUTime(os.Getpid()),
		requestCount: proxy.Requests.Load(), byteCount: proxy.Bytes.Load(),
	}
	for _, edge := range edges {
		usage.edgeCPU += getCPUTime(edge.pid)
	}
	return usage, err
}
