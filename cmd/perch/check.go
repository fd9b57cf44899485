package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
)

type checkCommand struct {
	JSON bool `name:"json" help:"Print each archive's report as a line of JSON."`
	settings
}

func (c *checkCommand) Run(p *process) error {
	cfg, err := c.buildNodeConfig(string(c.Listen))
	if err != nil {
		return err
	}
	reports := make([]archiveReport, len(cfg.Archives))
	var probes sync.WaitGroup
	for i, archive := range cfg.Archives {
		probes.Go(func() { reports[i] = probeArchive(&cfg, archive) })
	}
	probes.Wait()
	for i, archive := range cfg.Archives {
		if results := reports[i].AuthResults; archive.AuthURL != "" && len(results) > 0 && !results[0].Accepted {
			err = errors.Join(err, fmt.Errorf("archive-auth-url: AUTH for %s failed at archive %s: %q", results[0].URL, reports[i].URL, results[0].Error))
		}
	}
	if !c.JSON && err == nil {
		fmt.Fprintf(p.stdout, "The settings are valid: %s at %s.\n", describeRole(&cfg), cfg.PublicURL)
	}
	for _, report := range reports {
		if c.JSON {
			err = errors.Join(err, json.NewEncoder(p.stdout).Encode(report))
		} else {
			printReport(p.stdout, &report)
		}
		switch {
		case !report.Reachable:
			err = errors.Join(err, fmt.Errorf("archive %s is unreachable", report.URL))
		case cfg.ArchiveKey != nil && report.Auth == archiveclient.AuthRequired && !report.KeyAccepted:
			err = errors.Join(err, fmt.Errorf("archive %s does not accept the archive-key", report.URL))
		}
	}
	return err
}

func describeRole(cfg *edge.Config) string {
	switch {
	case len(cfg.Archives) > 0:
		return "an edge of " + english.Plural(len(cfg.Archives), "archive", "")
	case cfg.Members != nil:
		return "a standalone node for " + english.Plural(len(cfg.Members), "member", "")
	}
	return "a standalone node"
}

// archiveReport is the output for one archive.
type archiveReport struct {
	archiveclient.Report
	// AuthResults has the result for the archive's AUTH URL, then that for the public URL if it differs.
	// It is nil if the archive sends no challenge.
	AuthResults []authResult `json:"auth_results,omitempty"`
}

func probeArchive(node *edge.Config, a edge.ArchiveConfig) (report archiveReport) {
	cfg := archiveclient.Config{
		URL: a.URL, AuthURL: a.AuthURL, Key: node.ArchiveKey,
		Timeout: node.ArchiveTimeout, MaxMessage: node.Limits.MaxMessage,
	}
	if report.Report = archiveclient.Probe(context.Background(), cfg); !report.Reachable {
		return report
	}
	for _, relayURL := range slices.CompactFunc([]string{cmp.Or(a.AuthURL, a.URL), node.PublicURL}, nostr.SameRelay) {
		err := tryAuth(cfg, relayURL, nostr.GenerateSecretKey())
		if errors.Is(err, errNoChallenge) {
			return archiveReport{Report: report.Report}
		}
		if err != nil && cfg.Key != nil { // a members-only archive may reject unknown keys
			err = tryAuth(cfg, relayURL, cfg.Key)
		}
		result := authResult{URL: archiveclient.Redact(relayURL), Accepted: err == nil}
		if err != nil {
			result.Error = err.Error()
		}
		report.AuthResults = append(report.AuthResults, result)
	}
	return report
}

// printReport quotes whatever the archive wrote, which may hold a terminal's escapes.
func printReport(w io.Writer, r *archiveReport) {
	row := func(name, format string, args ...any) {
		fmt.Fprintf(w, "  %-10s %s\n", name, fmt.Sprintf(format, args...))
	}
	fmt.Fprintf(w, "\n%s\n", r.URL)
	if !r.Reachable {
		row("reachable", "no: %q", r.Error)
		return
	}
	row("reachable", "yes, in %s", r.Latency.Round(100*time.Microsecond))
	if r.Info == nil {
		row("NIP-11", "no")
	} else {
		row("NIP-11", "%q, running %q", r.Info.Name, strings.TrimSpace(r.Info.Software+" "+r.Info.Version))
	}
	if r.Error != "" {
		row("reads", "no: %q", r.Error)
	}
	switch {
	case r.Feed && r.Resumable:
		row("feed", "yes, resumable")
	case r.Feed:
		row("feed", "yes")
	default:
		row("feed", "no: %q", cmp.Or(r.FeedError, "not tried"))
	}
	switch {
	case r.PageCapSeen:
		row("page cap", "%d, as seen", r.PageCap)
	case r.PageCap > 0:
		row("page cap", "%d, as stated", r.PageCap)
	default:
		row("page cap", "none seen or stated")
	}
	if r.KeyAccepted {
		row("auth", "%s; the archive-key is accepted", r.Auth)
	} else {
		row("auth", "%s", cmp.Or(r.Auth, "unknown"))
	}
	for _, result := range r.AuthResults {
		if result.Accepted {
			row("auth URL", "%s is accepted", result.URL)
		} else {
			row("auth URL", "%s is rejected: %q", result.URL, result.Error)
		}
	}
	if r.Sync {
		row("NIP-77", "yes")
	} else {
		row("NIP-77", "no")
	}
}

// errNoChallenge means that the archive does not use NIP-42, so there is nothing to test.
var errNoChallenge = errors.New("the archive sent no AUTH challenge")

// authResult is an archive's response to an AUTH event signed for URL.
type authResult struct {
	URL      string `json:"url"`
	Accepted bool   `json:"accepted"`
	Error    string `json:"error,omitempty"`
}

// tryAuth authenticates key for relayURL on a new connection, since some relays allow one AUTH per connection.
func tryAuth(cfg archiveclient.Config, relayURL string, key *nostr.SecretKey) error {
	ctx := context.Background() // cfg.Timeout bounds each step
	challenges := make(chan string, 1)
	conn, err := archiveclient.New(cfg).Dial(ctx, nil, func(challenge string) {
		select {
		case challenges <- challenge:
		default:
		}
	})
	if err != nil {
		return err
	}
	defer conn.Close()

	// An archive sends its challenge on connection, or when it rejects a query for a private kind.
	giftWraps := nostr.All()
	giftWraps.Kinds, giftWraps.Limit = []nostr.Kind{nostr.KindGiftWrap}, 1
	if _, err := conn.Fetch(ctx, giftWraps); err == nil && len(challenges) == 0 {
		return errNoChallenge
	}
	var challenge string
	select {
	case challenge = <-challenges:
	case <-time.After(cfg.Timeout):
		return errNoChallenge
	}

	event, err := key.Sign(nostr.AuthDraft(relayURL, challenge, time.Now().Unix()))
	if err != nil {
		return fmt.Errorf("signing the AUTH event: %w", err)
	}
	verdict, err := conn.Authenticate(ctx, event)
	if err == nil && !verdict.Accepted {
		return errors.New(verdict.Message)
	}
	return err
}
