package finder

import (
	"context"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
)

const (
	// probeSteps is a probe's total timeout, in multiples of the timeout of one step.
	probeSteps = 6
	maxText    = 256
	maxNIPs    = 128
)

// Check is the result of probing a candidate.
type Check struct {
	At time.Time `json:"at"`
	archiveclient.Report
}

// checkCandidates probes the best clearnet candidates that have no recent check.
func (f *Finder) checkCandidates(ctx context.Context) {
	cfg := f.cfg.Checks
	client := f.guard.newClient(cfg.Timeout, false)
	var probes errgroup.Group
	probes.SetLimit(cfg.Parallel)
	candidates := slices.DeleteFunc(f.Candidates(), func(c Candidate) bool { return c.Network != clearnet })
	for _, c := range candidates[:min(len(candidates), cfg.Top)] {
		if ctx.Err() != nil || (c.Check != nil && !isDue(c.Check.At, f.now(), cfg.Cooldown)) {
			continue
		}
		probes.Go(func() error {
			probing, cancel := context.WithTimeout(ctx, probeSteps*time.Duration(cfg.Timeout))
			defer cancel()
			report := archiveclient.Probe(probing, archiveclient.Config{URL: c.URL, Timeout: time.Duration(cfg.Timeout), HTTPClient: client})
			if ctx.Err() == nil { // a canceled probe has no result
				f.list.setCheck(c.URL, &Check{At: f.now().UTC().Truncate(time.Second), Report: truncateReport(report)})
				f.metrics.checks.WithLabelValues(getResultLabel(report)).Inc()
			}
			return nil
		})
	}
	_ = probes.Wait() // a probe reports its failure in its result
}

func getResultLabel(r archiveclient.Report) string {
	switch {
	case !r.Reachable:
		return "unreachable"
	case r.Error != "":
		return "unreadable"
	}
	return "readable"
}

// truncateReport bounds the untrusted data that the list stores for a relay.
func truncateReport(r archiveclient.Report) archiveclient.Report {
	r.Error, r.FeedError = truncateText(r.Error), truncateText(r.FeedError)
	if info := r.Info; info != nil {
		r.Info = &nostr.RelayInfo{
			Name: truncateText(info.Name), Software: truncateText(info.Software), Version: truncateText(info.Version),
			SupportedNIPs: slices.Clone(info.SupportedNIPs[:min(len(info.SupportedNIPs), maxNIPs)]),
			Limitation:    info.Limitation,
		}
	}
	return r
}

func truncateText(text string) string {
	return strings.Clone(strings.ToValidUTF8(text[:min(len(text), maxText)], ""))
}
