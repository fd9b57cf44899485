package archiveclient_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

var (
	kindOneFilter    = fixture.Filter(`{"kinds":[1]}`)
	threeKindsFilter = fixture.Filter(`{"kinds":[1,2,3]}`)
)

func (r testArchive) sendNotice(q mockrelay.Request, text string) {
	r.relay.Reply(q, nostr.AppendMessage(nil, nostr.VerbNotice, text))
}

func TestARecurringNoticeFailsTheQuery(t *testing.T) {
	r := startArchive(t, mockrelay.Options{MaxKinds: 2}, archiveclient.Config{})
	r.relay.Add(newNotes(3)...)
	type source interface {
		Fetch(context.Context, nostr.Filter) (archiveclient.Page, error)
		Count(context.Context, []nostr.Filter) (int64, bool, error)
	}
	for name, s := range map[string]source{"shared": r.Archive, "dedicated": r.dialDedicated(t, nil)} {
		page, err := s.Fetch(t.Context(), threeKindsFilter)
		expectError(t, err, archiveclient.ErrQueryFailed)
		if !page.Hints.Has(nostr.Incomplete) || !strings.Contains(err.Error(), "too many kinds") || archiveclient.IsPermanent(err) {
			t.Errorf("%s connection: hints %v, error %v", name, page.Hints.Words(), err)
		}
		_, _, err = s.Count(t.Context(), []nostr.Filter{threeKindsFilter})
		expectError(t, err, archiveclient.ErrQueryFailed)
		if page, err := s.Fetch(t.Context(), kindOneFilter); err != nil || len(page.Events) != 3 {
			t.Errorf("%s connection: got %d events and %v, expected 3", name, len(page.Events), err)
		}
	}
}

func TestATransientStoreErrorIsRetried(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
	r.relay.Add(newNotes(3)...)
	var failed atomic.Bool
	r.relay.Set(func(o *mockrelay.Options) {
		o.FailQuery = func(mockrelay.Request) string {
			if failed.Swap(true) {
				return ""
			}
			return "pq: unknown error"
		}
	})
	r.expectRelayResult(t, kindOneFilter)
}

func TestANoticeWithoutEOSEIsAttributed(t *testing.T) {
	for notice, isPermanent := range map[string]bool{"invalid: Invalid string": true, "rate limited": false, "pq: no connection": false} {
		r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
		r.relay.OnRequest(func(q mockrelay.Request) {
			if isQuery(q) {
				r.sendNotice(q, notice)
				<-t.Context().Done()
			}
		}, nil)
		_, err := r.Fetch(t.Context(), kindOneFilter)
		if expectError(t, err, archiveclient.ErrQueryFailed); archiveclient.IsPermanent(err) != isPermanent {
			t.Errorf("IsPermanent(%v) = %v", err, !isPermanent)
		}
	}
}

func TestFailingFiltersDoNotAffectOtherPages(t *testing.T) {
	r := startArchive(t, mockrelay.Options{MaxKinds: 2, ReplyDelay: 2 * time.Millisecond}, archiveclient.Config{})
	r.relay.Add(newNotes(3)...)
	runMixedLoad := func() {
		runConcurrently(8, func(i int) {
			for range 5 {
				if i%2 == 0 {
					r.expectRelayResult(t, kindOneFilter)
				} else if _, err := r.Fetch(t.Context(), threeKindsFilter); !errors.Is(err, archiveclient.ErrQueryFailed) {
					t.Errorf("the failing filter got %v", err)
				}
			}
		})()
	}
	runMixedLoad()
	r.relay.ResetCounters()
	runMixedLoad()
	validRequests := slices.DeleteFunc(r.relay.Counters().Fetches, func(q mockrelay.Request) bool { return len(q.Filters[0].Kinds) != 1 })
	if len(validRequests) != 20 {
		t.Errorf("20 valid pages cost %d requests", len(validRequests))
	}
}

func TestAGreetingNoticeFailsNoPage(t *testing.T) {
	relay := mockrelay.Start(t, mockrelay.Options{})
	relay.Add(newNotes(3)...)
	relay.OnRequest(func(q mockrelay.Request) {
		if q.Sub == "1" { // the first request of a connection
			relay.Reply(q, nostr.AppendMessage(nil, nostr.VerbNotice, "welcome"))
		}
	}, nil)
	r := runArchive(t, relay, archiveclient.Config{})
	r.feed.expectEntries(t, "up")
	r.expectRelayResult(t, kindOneFilter)
	if page, err := r.dialDedicated(t, nil).Fetch(t.Context(), kindOneFilter); err != nil || len(page.Events) != 3 {
		t.Errorf("got %d events and %v, expected 3", len(page.Events), err)
	}
}

func TestIsPermanent(t *testing.T) {
	for reason, expected := range map[string]bool{
		"ERROR: bad req: unindexed tag filter": true, "blocked: no": true, "unsupported: no": true,
		"error: database": false, "rate-limited: slow down": false, "no prefix": false,
	} {
		if archiveclient.IsPermanent(fmt.Errorf("wrapped: %w", nostr.ParseRefusal(reason))) != expected {
			t.Errorf("IsPermanent(%q) = %v", reason, !expected)
		}
	}
}

func TestEchoedClientTextLowersNoLimitAndAbortsNothing(t *testing.T) {
	fields := []string{"max_limit", "too many subscriptions", "message too large", "rate-limited: x", "auth-required: x", "unknown command"}
	for _, verb := range []nostr.Verb{nostr.VerbClosed, nostr.VerbNotice} {
		r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
		r.relay.Add(newNotes(3)...)
		r.relay.ResetCounters()
		blocked, release := context.WithCancel(t.Context())
		r.relay.OnRequest(func(q mockrelay.Request) {
			switch parts := strings.Split(q.Filters[0].Extra, `"`); {
			case len(parts) > 1 && verb == nostr.VerbNotice:
				r.sendNotice(q, parts[1])
			case len(parts) > 1:
				r.relay.Reply(q, nostr.AppendMessage(nil, verb, q.Sub, parts[1]))
			case isQuery(q):
				<-blocked.Done()
			}
		}, nil)
		before := r.Profile()
		waitForPages := runConcurrently(2, func(int) { r.expectRelayResult(t, kindOneFilter) })
		fixture.WaitUntil(t, "both pages are open", func() bool { return countQueries(r.relay.Counters()) == 2 })
		for _, field := range fields {
			_, err := r.Fetch(t.Context(), fixture.Filter(`{%q:%q}`, field, newPadding(2000)))
			if refusal, ok := errors.AsType[nostr.Refusal](err); !ok || refusal.Prefix == nostr.PrefixAuthRequired || refusal.Prefix == nostr.PrefixRateLimited {
				t.Errorf("%s %q: got %v", verb, field, err)
			}
		}
		release()
		waitForPages()
		after := r.Profile()
		if after.Latency = before.Latency; after != before {
			t.Errorf("%s changed the profile from %+v to %+v", verb, before, after)
		}
		if pages := slices.DeleteFunc(r.relay.Counters().Fetches, func(q mockrelay.Request) bool { return q.Filters[0].Kinds == nil }); len(pages) != 2 {
			t.Errorf("%s: 2 other pages cost %d requests", verb, len(pages))
		}
	}
}

func TestInvalidEventsOccupyTheirSlotsAndAreCounted(t *testing.T) {
	registry := prometheus.NewRegistry()
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{
		Metrics: archiveclient.NewMetrics(registry),
		Environment: verifyFunc(func(events []*nostr.Event) []*nostr.Event {
			return slices.DeleteFunc(events, func(e *nostr.Event) bool { return !e.Verify() })
		}),
	})
	r.relay.AddRaw(strings.Replace(newNote(1, "").JSON, `"tags":[]`, `"tags":[["t",null]]`, 1))
	r.relay.AddRaw(strings.Replace(newNote(2, "").JSON, `"kind":1`, `"kind":70000`, 1))
	r.relay.AddRaw(strings.Replace(newNote(3, "original").JSON, "original", "altered", 1))
	r.relay.Add(newNote(4, "unsigned"), newSignedNote("valid"))
	r.feed.expectEntries(t, "up", "unsigned", "valid")
	page := r.fetchPage(t, nostr.All())
	if len(page.Events) != 1 || page.Sent != 5 || page.Oldest != 1 || page.Hints != 0 {
		t.Errorf("got %d events, Sent %d, Oldest %d, hints %v", len(page.Events), page.Sent, page.Oldest, page.Hints.Words())
	}
	if count := fixture.Metric(t, registry, "perch_archive_dropped_total", "invalid"); count != 7 {
		t.Errorf("counted %v invalid events, expected 3 in the feed and 4 in the page", count)
	}
}

func TestAnOpenZeroLimitSubscriptionIsNoFeedAtAGatedArchive(t *testing.T) {
	options := membersOnly()
	options.ZeroLimitSkipsPolicy = true
	for name, key := range map[string]*nostr.SecretKey{"no key": nil, "refused key": fixture.Key(2), "member key": fixture.Key(1)} {
		t.Run(name, func(t *testing.T) {
			relay := mockrelay.Start(t, options)
			relay.OnRequest(nil, func(q mockrelay.Request) {
				if q.Feed && len(q.Keys) == 0 {
					relay.Add(newNote(1, "private"))
				}
			})
			r := runArchive(t, relay, archiveclient.Config{Key: key})
			isMember := name == "member key"
			if p := r.Profile(); !p.Gated || p.Feed != isMember || slices.Contains(r.feed.getEntries(), "private") {
				t.Fatalf("profile %+v, feed %q", p, r.feed.getEntries())
			}
			if report := archiveclient.Probe(t.Context(), archiveclient.Config{URL: relay.URL(), Key: key}); report.Feed != isMember || report.Auth != archiveclient.AuthRequired {
				t.Errorf("report: %+v", report)
			}
			relay.Set(func(o *mockrelay.Options) { o.Members = nil })
			r.RestartFeed()
			fixture.WaitUntil(t, "the archive is public", func() bool { p := r.Profile(); return p.Feed && !p.Gated })
		})
	}
}

func TestTheFeedNeedsPositiveEvidence(t *testing.T) {
	isHidden := func(e *nostr.Event) bool { return e.CreatedAt > 1 }
	for name, c := range map[string]struct {
		options                    mockrelay.Options
		storedCount, baselineCount int
		isProven                   bool
	}{
		"events":                 {mockrelay.Options{NoCount: true}, 30, 20, true},
		"hint":                   {mockrelay.Options{NoCount: true, Hints: true}, 0, 0, true},
		"FEED":                   {mockrelay.Options{NoCount: true, Resumable: true}, 0, 0, true},
		"COUNT":                  {mockrelay.Options{}, 0, 0, true},
		"NIP-77":                 {mockrelay.Options{NoCount: true, Sync: true}, 0, 0, true},
		"full page":              {mockrelay.Options{NoCount: true, Hidden: isHidden}, 30, 1, true},
		"one subscription":       {mockrelay.Options{MaxSubscriptions: 1}, 3, 3, true},
		"no confirmation":        {mockrelay.Options{NoCount: true}, 0, 0, false},
		"broad filters disabled": {mockrelay.Options{LimitScrapers: true, Sync: true}, 3, 0, false},
	} {
		t.Run(name, func(t *testing.T) {
			relay := mockrelay.Start(t, c.options)
			relay.Add(newNotes(c.storedCount)...)
			r := runArchive(t, relay, archiveclient.Config{})
			p, calls := r.Profile(), r.feed.getEntries()
			if p.Feed != c.isProven || p.NoFeed == c.isProven || slices.Contains(calls, "up") != c.isProven || len(r.FeedBaseline().Events) != c.baselineCount {
				t.Errorf("profile %+v, feed %q, %d baseline events", p, calls, len(r.FeedBaseline().Events))
			}
			if report := archiveclient.Probe(t.Context(), archiveclient.Config{URL: relay.URL()}); report.Feed != c.isProven {
				t.Errorf("report: %+v", report)
			}
		})
	}
}

func TestAnUnprovenFeedIsProbedAgain(t *testing.T) {
	t.Parallel()
	r := startArchive(t, mockrelay.Options{NoCount: true}, archiveclient.Config{})
	r.relay.Add(newNote(1, "first"))
	r.feed.expectEntries(t, "up", "first")

	r = startArchive(t, mockrelay.Options{NoCount: true}, archiveclient.Config{})
	r.relay.AddSilently(newNote(1, "imported"))
	r.feed.expectEntries(t, "up")
}

func TestAnArchiveThatOmitsEOSEForZeroLimitsWorks(t *testing.T) {
	r := startArchive(t, mockrelay.Options{NoEOSEForZeroLimit: true}, archiveclient.Config{})
	listener := &recorder{}
	if _, err := r.dialDedicated(t, nil).Subscribe(t.Context(), []nostr.Filter{fixture.Filter(`{"#d":[""],"limit":0}`)}, listener); err != nil {
		t.Fatal(err)
	}
	listener.expectEntries(t, "eose[]")
	r.relay.Add(nostr.Draft{Kind: 30000, Content: "live", Tags: [][]string{{"d", ""}}}.Unsigned(nostr.PubKey{1}))
	listener.expectEntries(t, "live")
	r.feed.expectEntries(t, "up", "live")
}

func TestMessagesLostAfterTheHandshakeAreHarmless(t *testing.T) {
	t.Parallel()
	r := startArchive(t, mockrelay.Options{LoseEarlyMessages: 100 * time.Millisecond}, archiveclient.Config{})
	if !r.publish(t, newSignedNote("first")).Accepted {
		t.Error("the first write was refused")
	}
	r.feed.expectEntries(t, "up", "first")
	r.expectRelayResult(t, kindOneFilter)
	if page, err := r.dialDedicated(t, nil).Fetch(t.Context(), kindOneFilter); err != nil || len(page.Events) != 1 {
		t.Errorf("got %d events and %v, expected 1", len(page.Events), err)
	}
}

func TestAnEphemeralEventIsAcceptedOnItsEchoAndNeverResent(t *testing.T) {
	r := startArchive(t, mockrelay.Options{NoOKForEphemeral: true}, archiveclient.Config{})
	newEphemeral := func(content string) *nostr.Event { return fixture.Event(fixture.Key(1), 23194, 1, content) }
	if !r.publish(t, newEphemeral("shared")).Accepted {
		t.Error("refused on the shared connection")
	}
	if verdict, err := r.dialDedicated(t, nil).Publish(t.Context(), newEphemeral("dedicated")); err != nil || !verdict.Accepted {
		t.Errorf("got %+v and %v on a dedicated connection", verdict, err)
	}
	r.relay.Set(func(o *mockrelay.Options) { o.Feed = mockrelay.FeedDead })
	waitForPublish := runConcurrently(1, func(int) {
		if _, err := r.Publish(t.Context(), newEphemeral("interrupted")); !errors.Is(err, archiveclient.ErrUnavailable) {
			t.Errorf("got %v, expected ErrUnavailable", err)
		}
	})
	fixture.WaitUntil(t, "the event has arrived", func() bool { return r.relay.Counters().Writes == 3 })
	r.relay.Cut()
	r.relay.Restore()
	if waitForPublish(); r.relay.Counters().Writes != 3 {
		t.Errorf("3 events cost %d writes", r.relay.Counters().Writes)
	}
}

// queryRecorder is a transport that records the URL query of each WebSocket upgrade.
type queryRecorder struct{ queries sync.Map }

func (q *queryRecorder) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Header.Get("Upgrade") != "" {
		q.queries.Store(request.URL.RawQuery, true)
	}
	return http.DefaultTransport.RoundTrip(request)
}

func TestHintsAreRequestedWithoutNIP11(t *testing.T) {
	relay, recorder := mockrelay.Start(t, mockrelay.Options{NoInfo: true}), &queryRecorder{}
	r := runArchive(t, relay, archiveclient.Config{URL: relay.URL() + "/?token=a%2Fb", HTTPClient: &http.Client{Transport: recorder}})
	r.dialDedicated(t, nil)
	var queries []any
	for query := range recorder.queries.Range {
		queries = append(queries, query)
	}
	if !slices.Equal(queries, []any{"hints=1&token=a%2Fb"}) || strings.Contains(r.AuthURL(), "hints") {
		t.Errorf("dialled with %q, AUTH URL %q", queries, r.AuthURL())
	}
}

func TestTheArchiveDecidesWhichEventsHaveAnEmptyD(t *testing.T) {
	r := startArchive(t, mockrelay.Options{MissingDIsEmpty: true}, archiveclient.Config{})
	f, listener := fixture.Filter(`{"kinds":[30000],"#d":["","a"]}`), &recorder{}
	if _, err := r.dialDedicated(t, nil).Subscribe(t.Context(), []nostr.Filter{f}, listener); err != nil {
		t.Fatal(err)
	}
	listener.expectEntries(t, "eose[]")
	e := fixture.Event(fixture.Key(1), 30000, 1, "no d tag")
	r.relay.Add(e)
	listener.expectEntries(t, "no d tag")
	if page := r.fetchPage(t, f); len(page.Events) != 1 {
		t.Errorf("got %d events, expected 1", len(page.Events))
	}
	if archiveclient.Matches(new(fixture.Filter(`{"#d":["a"]}`)), e) || archiveclient.Matches(new(fixture.Filter(`{"#d":[""],"#t":[""]}`)), e) {
		t.Error("a condition other than an empty #d was ignored")
	}
}

func TestCancellationEndsEveryRequest(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Sync: true}, archiveclient.Config{Timeout: time.Hour})
	r.relay.Set(func(o *mockrelay.Options) { o.ReplyDelay = time.Hour })
	for name, request := range map[string]func(context.Context) error{
		"Fetch": func(ctx context.Context) error { _, err := r.Fetch(ctx, kindOneFilter); return err },
		"isolated Fetch": func(ctx context.Context) error {
			_, err := r.Fetch(ctx, fixture.Filter(`{"#t":["limit"]}`))
			return err
		},
		"Count":   func(ctx context.Context) error { _, _, err := r.Count(ctx, []nostr.Filter{kindOneFilter}); return err },
		"Publish": func(ctx context.Context) error { _, err := r.Publish(ctx, newSignedNote("")); return err },
		"Dial":    func(ctx context.Context) error { _, err := r.Dial(ctx, nil, nil); return err },
	} {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(20*time.Millisecond, cancel)
		if err := request(ctx); !errors.Is(err, context.Canceled) {
			t.Errorf("%s returned %v", name, err)
		}
	}
}
