package visit

import (
	"cmp"
	"encoding/binary"
	"slices"
	"strconv"
	"time"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/workload"
)

const (
	screenSize = 20 // notes whose profiles, reactions and parents are requested together
	pageSize   = 2 * screenSize
)

// browse performs the visit. The client profile supplies the steps in which clients differ.
func (s *session) browse() {
	self := s.getPubKey().String()
	s.loadLists()
	steps := []func(){
		func() { s.profile.openFeed(s); s.showFeed() },
		func() { s.subscribe("notifications", filterByTag(mentionKinds, 50, "p", self)) },
	}
	if s.index%2 == 0 {
		steps = append(steps, func() {
			giftWraps := filterByTag([]nostr.Kind{nostr.KindGiftWrap}, 100, "p", self)
			s.signIn(giftWraps)
			s.subscribe(shapeDMs, giftWraps)
		})
	}
	runConcurrently(steps...)

	actions := slices.Repeat([]func(){s.scrollFeed}, 1+s.random.IntN(2))
	for range 1 + s.random.IntN(4) {
		actions = append(actions, []func(){s.openThread, s.openTimeline, s.openHashtag}[s.random.IntN(3)])
	}
	for _, action := range slices.Insert(actions, s.random.IntN(len(actions)+1), s.writeEvent) {
		select {
		case <-s.ctx.Done():
			return
		case <-time.After(time.Duration(2 * s.random.Float64() * float64(s.cfg.ThinkTime))):
			action()
		}
	}
}

func (s *session) loadLists() {
	lists := s.query("own lists", filterByAuthors(listKinds, nostr.NoLimit, s.getPubKey()))
	if i := slices.IndexFunc(lists, func(e *nostr.Event) bool { return e.Kind == workload.KindFollows }); i >= 0 {
		s.follows = parseTags("p", nostr.ParsePubKey, lists[i])
	} else { // the client's stored copy, so that a failed query does not reduce the load
		s.follows = s.cfg.Population.GetFollows(s.user)
	}
}

// appendPage queues events, which are newest first, for showFeed.
func (s *session) appendPage(events []*nostr.Event) {
	s.unshown = append(s.unshown, events...)
	if len(events) > 0 {
		s.until = min(s.until, events[len(events)-1].CreatedAt-1)
	}
}

func (s *session) openFeed() {
	s.appendPage(s.subscribe("feed", filterByAuthors(feedKinds, pageSize, s.follows...)))
}

func (s *session) loadOlderPage() {
	f := filterByAuthors(feedKinds, screenSize, s.follows...)
	f.Until = s.until
	s.appendPage(s.query("scroll", f))
}

func (s *session) scrollFeed() {
	s.profile.loadNextPage(s)
	s.showFeed()
}

func (s *session) showFeed() {
	count := min(len(s.unshown), pageSize)
	s.showNotes(s.unshown[:count])
	s.unshown = s.unshown[count:]
}

func (s *session) showNotes(notes []*nostr.Event) {
	s.shown = append(s.shown, notes...)
	claimUnrequested(s, getIDs(notes))
	for screen := range slices.Chunk(notes, screenSize) {
		runConcurrently(
			func() { s.loadProfiles(screen) },
			func() { s.profile.loadReactions(s, screen) },
			func() { s.loadParents(screen) })
	}
}

func (s *session) loadProfiles(notes []*nostr.Event) {
	if authors := claimUnrequested(s, getAuthors(notes)); len(authors) > 0 {
		s.query("profiles", filterByAuthors(profileKinds, nostr.NoLimit, authors...))
	}
}

func (s *session) loadReactions(notes []*nostr.Event) {
	s.query("reactions", filterByTag(reactionKinds, 500, "e", formatAll(getIDs(notes))...))
}

func (s *session) loadParents(notes []*nostr.Event) {
	if ids := claimUnrequested(s, parseTags("e", nostr.ParseID, notes...)); len(ids) > 0 {
		s.query("parents", nostr.ByIDs(ids...))
	}
}

// pickShownNote returns a random shown note, or nil if there is none. It picks by id rather than
// by index, so that runs mostly pick the same note although concurrent writes shift their feeds.
func (s *session) pickShownNote() *nostr.Event {
	salt := s.random.Uint64()
	if len(s.shown) == 0 {
		return nil
	}
	getRank := func(e *nostr.Event) uint64 { return binary.BigEndian.Uint64(e.ID[:]) * (salt | 1) }
	return slices.MinFunc(s.shown, func(a, b *nostr.Event) int { return cmp.Compare(getRank(a), getRank(b)) })
}

func (s *session) openThread() {
	if note := s.pickShownNote(); note != nil {
		root, isReply := note.Tag("e")
		if !isReply {
			root = note.ID.String()
		}
		replies := s.query("thread", filterByTag(noteKinds, 100, "e", root))
		s.showNotes(replies[:min(len(replies), screenSize)])
	}
}

func (s *session) openTimeline() {
	if note := s.pickShownNote(); note != nil {
		s.showNotes(s.profile.loadTimeline(s, note.PubKey))
	}
}

func (s *session) loadTimeline(author nostr.PubKey) []*nostr.Event {
	return s.query("timeline", filterByAuthors(feedKinds, screenSize, author))
}

func (s *session) openHashtag() {
	s.showNotes(s.query("hashtag", filterByTag(noteKinds, screenSize, "t", workload.DrawHashtag(s.random))))
}

// writeEvent publishes a note, a reply or a reaction, in the proportions of the stored events.
func (s *session) writeEvent() {
	const noteWeight, replyWeight, reactionWeight = 25, 20, 37
	draft := nostr.Draft{
		CreatedAt: time.Now().Unix(), Kind: workload.KindNote, Content: "A note written during visit " + strconv.Itoa(s.index),
		Tags: [][]string{{"nonce", strconv.Itoa(s.index), "0"}},
	}
	choice := s.random.IntN(noteWeight + replyWeight + reactionWeight)
	if parent := s.pickShownNote(); parent != nil && choice >= noteWeight {
		draft.Tags = append(draft.Tags, []string{"e", parent.ID.String()}, []string{"p", parent.PubKey.String()})
		if choice >= noteWeight+replyWeight {
			draft.Kind, draft.Content = workload.KindReaction, "+"
		}
	}
	s.publishDraft(draft)
}
