package visit

import (
	"slices"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/workload"
)

const (
	hourSeconds = 3600

	kindComment nostr.Kind = 1111
	kindReport  nostr.Kind = 1984
)

// profile holds the steps of a visit in which clients differ.
type profile struct {
	openFeed, loadNextPage func(*session)
	loadReactions          func(*session, []*nostr.Event)
	loadTimeline           func(*session, nostr.PubKey) []*nostr.Event
	// replacesSubscriptions makes each REQ replace the open one of its shape.
	replacesSubscriptions bool
}

// profileOverrides holds, for each client name, its differences from the generic client.
var profileOverrides = map[string]func(*profile){
	GenericClient: func(*profile) {},
	"amethyst": func(p *profile) {
		p.openFeed, p.loadNextPage, p.loadReactions = openAmethystFeed, refreshAmethystFeed, loadAmethystReactions
		p.replacesSubscriptions = true
	},
	"damus":   func(p *profile) { p.openFeed, p.loadTimeline = openDamusFeed, loadDamusTimeline },
	"jumble":  func(p *profile) { p.loadReactions = loadJumbleCounts },
	"coracle": func(p *profile) { p.openFeed, p.loadNextPage = newWindowedFeed(0), loadFeedWindows },
	"snort":   func(p *profile) { p.openFeed, p.loadNextPage = newWindowedFeed(1), loadFeedWindows },
}

func newProfile(override func(*profile)) profile {
	p := profile{
		openFeed: (*session).openFeed, loadNextPage: (*session).loadOlderPage,
		loadReactions: (*session).loadReactions, loadTimeline: (*session).loadTimeline,
	}
	override(&p)
	return p
}

// openAmethystFeed resumes from the EOSE of a previous session, within the last day of the stored events.
func openAmethystFeed(s *session) {
	s.lastEOSE = s.cfg.Newest - s.random.Int64N(24*hourSeconds)
	refreshAmethystFeed(s)
}

func refreshAmethystFeed(s *session) {
	var filters []nostr.Filter
	for _, kinds := range [][]nostr.Kind{
		{1, 6, 16, 20, 21, 22, 1063, 1068, 1111, 1222, 1244, 6969, 9802, 30023, 30402, 30818},
		{40, 42, 1311, 30311, 30312, 30313, 31922, 31923, 34550},
		{8, 1337, 1808, 30009, 31337, 34235, 34236},
	} {
		f := filterByAuthors(kinds, 400, s.follows...)
		f.Since = s.lastEOSE
		filters = append(filters, f)
	}
	s.unshown = append(s.subscribe("amethyst feed", filters...), s.unshown...)
	s.lastEOSE = time.Now().Unix()
}

func loadAmethystReactions(s *session, notes []*nostr.Event) {
	ids := formatAll(getIDs(notes))
	reports := filterByTag([]nostr.Kind{kindReport}, nostr.NoLimit, "p", formatAll(getAuthors(notes))...)
	reports.Authors = slices.Clone(s.follows)
	reports.Normalize()
	runConcurrently(
		func() {
			s.query("amethyst references", filterByTag(nil, nostr.NoLimit, "e", ids...), filterByTag(nil, nostr.NoLimit, "E", ids...))
		},
		func() { s.query("amethyst reports", reports) })
}

func openDamusFeed(s *session) {
	const chunkSize = 500
	var feed, profiles []nostr.Filter
	for authors := range slices.Chunk(s.follows, chunkSize) {
		feed = append(feed, filterByAuthors(feedKinds, 500, authors...))
		profiles = append(profiles, filterByAuthors(profileKinds, nostr.NoLimit, authors...))
	}
	claimUnrequested(s, s.follows)
	runConcurrently(
		func() { s.appendPage(s.subscribe("damus feed", feed...)) },
		func() { s.query("damus profiles", profiles...) })
}

func loadDamusTimeline(s *session, author nostr.PubKey) (notes []*nostr.Event) {
	followers := filterByTag([]nostr.Kind{workload.KindFollows}, nostr.NoLimit, "p", author.String())
	runConcurrently(func() { notes = s.loadTimeline(author) }, func() { s.query("damus followers", followers) })
	return notes
}

// loadJumbleCounts sends one REQ of two to five filters for each note.
func loadJumbleCounts(s *session, notes []*nostr.Event) {
	kinds := []nostr.Kind{workload.KindReaction, workload.KindRepost, workload.KindZap, workload.KindNote, kindComment}
	var queries []func()
	for _, note := range notes {
		var filters []nostr.Filter
		for _, kind := range kinds[:2+note.ID[0]%4] {
			filters = append(filters, filterByTag([]nostr.Kind{kind}, 500, "e", note.ID.String()))
		}
		queries = append(queries, func() { s.query("jumble counts", filters...) })
	}
	runConcurrently(queries...)
}

// newWindowedFeed returns an openFeed step with separate requests for live and stored events.
func newWindowedFeed(liveLimit int) func(*session) {
	return func(s *session) {
		s.until, s.window = time.Now().Unix(), hourSeconds
		live := filterByAuthors(feedKinds, liveLimit, s.follows...)
		runConcurrently(func() { s.subscribe("live feed", live) }, func() { loadFeedWindows(s) })
	}
}

// loadFeedWindows requests consecutive time windows until it has a screen of notes. A short page widens the next window.
func loadFeedWindows(s *session) {
	for len(s.unshown) < screenSize && s.until > s.cfg.Newest-workload.MonthSeconds {
		f := filterByAuthors(feedKinds, screenSize, s.follows...)
		// The first window also spans the gap between the stored month and the present.
		f.Since, f.Until = min(s.until, s.cfg.Newest)-s.window, s.until
		page := s.query("feed window", f)
		s.appendPage(page)
		if len(page) < screenSize {
			s.until, s.window = f.Since-1, s.window*4
		}
	}
}
