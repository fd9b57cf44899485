package archiveclient_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"testing"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/fixture"
	"github.com/perch/perch/test/mockrelay"
)

type pageSource interface {
	Pages(context.Context, nostr.Filter, []*nostr.Event) iter.Seq2[archiveclient.ResultPage, error]
}

// readAllPages returns the merged pages of f, and checks each proof against the relay's contents.
func readAllPages(t *testing.T, r testArchive, source pageSource, f nostr.Filter, cached []*nostr.Event) (events []*nostr.Event, hints nostr.Hints, err error) {
	t.Helper()
	for page, pageErr := range source.Pages(fixture.NewContext(t), f, cached) {
		if err != nil {
			t.Errorf("an element follows the error %v", err)
		}
		events, hints, err = append(events, page.Events...), hints|page.Hints, pageErr
		if !page.Proved {
			continue
		}
		proof := page.Filter
		proof.Since, proof.Limit = page.ProvedSince, nostr.NoLimit
		if missing := archiveclient.ExcludeIDs(nostr.ByIDs(fixture.IDs(r.relay.Matching(proof))...), page.Events); len(missing.IDs) > 0 {
			t.Errorf("the page that proves %.120s lacks %d events", proof, len(missing.IDs))
		}
	}
	return nostr.Union(events), hints, err
}

// newEvents returns count events of one kind by author, from createdAt down in steps of interval.
func newEvents(count int, author byte, kind nostr.Kind, createdAt, interval int64, tags ...[]string) (events []*nostr.Event) {
	for i := range int64(count) {
		draft := nostr.Draft{Kind: kind, CreatedAt: createdAt - i*interval, Content: fmt.Sprint(i), Tags: tags}
		events = append(events, draft.Unsigned(nostr.PubKey{author}))
	}
	return events
}

func TestPagesProveTheResultOrFailAsUnproved(t *testing.T) {
	const newest = 10_000
	first, second, recipient := nostr.PubKey{1}, nostr.PubKey{2}, nostr.PubKey{3}.String()
	isNewest30 := func(e *nostr.Event) bool { return e.CreatedAt > newest-30 }
	oneTimestamp := append(newEvents(20, 1, 1, newest, 0), newEvents(20, 2, 1, newest, 0)...)
	type testCase struct {
		options    mockrelay.Options
		events     []*nostr.Event
		filter     string
		isUnproved bool
	}
	cases := map[string]testCase{
		"8 events, cap 3":   {options: mockrelay.Options{PageCap: 3}, events: newEvents(8, 1, 1, newest, 1), filter: `{"kinds":[1],"limit":100}`},
		"30 of 500 hidden":  {options: mockrelay.Options{PageCap: 500, Hidden: isNewest30}, events: newEvents(560, 1, 1, newest, 1), filter: `{"kinds":[1],"limit":1000}`},
		"first page hidden": {options: mockrelay.Options{Hidden: isNewest30}, events: newEvents(40, 1, 1, newest, 1), filter: `{"kinds":[1],"limit":1}`},
		"one timestamp, two authors": {
			options: mockrelay.Options{PageCap: 25, TiesByArrival: true}, events: oneTimestamp,
			filter: fmt.Sprintf(`{"authors":["%s","%s"],"limit":30}`, first, second),
		},
		"one timestamp, one key": {
			options: mockrelay.Options{PageCap: 25, TiesByArrival: true}, events: oneTimestamp, filter: `{"kinds":[1],"limit":30}`, isUnproved: true,
		},
		"one timestamp, one key, NIP-77": {
			options: mockrelay.Options{PageCap: 25, TiesByArrival: true, Sync: true}, events: oneTimestamp, filter: `{"kinds":[1],"limit":30}`,
		},
		"one timestamp, cap 5": {
			options: mockrelay.Options{PageCap: 5, NoCount: true}, events: append(newEvents(8, 1, 1, newest, 0), newEvents(1, 2, 1, newest-1, 0)...),
			filter: fmt.Sprintf(`{"authors":["%s"],"limit":100}`, first), isUnproved: true,
		},
	}
	privateKinds := nostr.KindSet{Kinds: []nostr.Kind{4}}
	behindMessages := append(newEvents(30, 1, 4, newest, 1, []string{"p", recipient}), newEvents(1, 2, 1, 100, 0, []string{"p", recipient})...)
	for _, filter := range []string{`{"limit":100}`, `{"#p":["` + recipient + `"],"limit":100}`, `{"kinds":[1,4],"limit":100}`} {
		for _, sync := range []bool{false, true} {
			cases[fmt.Sprintf("a page of private events, %.10s, NIP-77 %v", filter, sync)] = testCase{
				options: mockrelay.Options{PageCap: 25, PrivateKinds: privateKinds, Sync: sync}, events: behindMessages, filter: filter, isUnproved: !sync,
			}
		}
	}
	for name, c := range cases {
		for _, dedicated := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, dedicated %v", name, dedicated), func(t *testing.T) {
				r := startArchive(t, c.options, archiveclient.Config{PrivateKinds: privateKinds})
				r.relay.AddSilently(c.events...)
				var source pageSource = r.Archive
				if dedicated {
					source = r.dialDedicated(t, nil)
				}
				f := fixture.Filter("%s", c.filter)
				events, hints, err := readAllPages(t, r, source, f, nil)
				if c.isUnproved {
					expectError(t, err, archiveclient.ErrUnproved)
					return
				}
				expected := r.relay.Matching(f)
				if err != nil || len(expected) == 0 || !slices.Equal(fixture.IDs(events[:min(len(events), f.Limit)]), fixture.IDs(expected)) {
					t.Errorf("got %d events and %v, expected %d", len(events), err, len(expected))
				}
				if len(expected) < f.Limit && !hints.Has(nostr.Finish) {
					t.Error("no page has the hint finish")
				}
			})
		}
	}
}

func TestPagesSplitsAListOverAnUnstatedLimit(t *testing.T) {
	r := startArchive(t, mockrelay.Options{MaxAuthors: 12, MaxIDs: 12, FailSilently: true}, archiveclient.Config{})
	byAuthor := nostr.All()
	for author := range byte(40) {
		byAuthor.Authors = append(byAuthor.Authors, nostr.PubKey{author + 1})
		r.relay.AddSilently(newEvents(1, author+1, 1, 100+int64(author), 0)...)
	}
	byAuthor.Limit = 100
	byID := nostr.ByIDs(fixture.IDs(r.relay.Matching(byAuthor))...)
	byID.Limit = 100
	r.OfferCanaries(r.fetchPage(t, kindOneFilter).Events)
	for _, f := range []nostr.Filter{byAuthor, byID} {
		if events, hints, err := readAllPages(t, r, r.Archive, f, nil); len(events) != 40 || hints != nostr.Finish || err != nil {
			t.Errorf("%.20s: got %d events, hints %v and %v, expected 40 and finish", f, len(events), hints.Words(), err)
		}
	}
}

func TestPagesDownloadsOnlyWhatIsNotCached(t *testing.T) {
	r := startArchive(t, mockrelay.Options{Sync: true}, archiveclient.Config{})
	stored, f := newEvents(30, 1, 1, 1000, 1), fixture.Filter(`{"kinds":[1],"limit":29}`)
	r.relay.AddSilently(stored...)
	r.relay.Drop(stored[5].ID)
	events, _, err := readAllPages(t, r, r.Archive, f, stored[1:])
	if !slices.Equal(fixture.IDs(events), fixture.IDs(r.relay.Matching(f))) || err != nil {
		t.Errorf("got %d events and %v, expected 29", len(events), err)
	}
	if sentCount := r.relay.Counters().EventsSent; sentCount != 1 {
		t.Errorf("the relay sent %d events, expected 1", sentCount)
	}
}

func TestPagesStopsWithItsLoopOrItsContext(t *testing.T) {
	r := startArchive(t, mockrelay.Options{PageCap: 3}, archiveclient.Config{})
	r.relay.AddSilently(newNotes(30)...)
	f := fixture.Filter(`{"kinds":[1],"limit":100}`)
	for _, err := range r.Pages(fixture.NewContext(t), f, nil) {
		fixture.Check(t, err)
		break
	}
	if queryCount := countQueries(r.relay.Counters()); queryCount != 1 {
		t.Errorf("the relay got %d queries, expected 1", queryCount)
	}
	ctx, cancel := context.WithCancelCause(fixture.NewContext(t))
	cause := errors.New("cancelled by the caller")
	var err error
	for _, err = range r.Pages(ctx, f, nil) {
		cancel(cause)
	}
	cancel(nil)
	expectError(t, err, cause)
}

func TestARefusedKindIsReportedAsRestricted(t *testing.T) {
	r := startArchive(t, mockrelay.Options{}, archiveclient.Config{})
	r.relay.AddSilently(newEvents(1, 1, 7, 100, 0)...)
	f := fixture.Filter(`{"kinds":[7],"limit":1}`)
	if _, _, err := readAllPages(t, r, r.Archive, f, nil); err != nil || !r.IsPublicKind(7) {
		t.Fatalf("kind 7 is not public; error %v", err)
	}
	r.relay.Set(func(o *mockrelay.Options) {
		o.Refuse = func(q mockrelay.Request) string {
			if slices.Contains(q.Filters[0].Kinds, 7) {
				return "auth-required: kind 7"
			}
			return ""
		}
	})
	_, _, err := readAllPages(t, r, r.Archive, f, nil)
	expectRefusal(t, err, nostr.PrefixAuthRequired)
	for kind, wasPublic := range r.WatchRestrictions(fixture.NewContext(t)) {
		if kind != 7 || !wasPublic || !r.IsPrivateKind(7) {
			t.Errorf("got kind %d and wasPublic %v, expected 7 and true", kind, wasPublic)
		}
		return
	}
	t.Error("no restriction was reported")
}
