package workload

import (
	"fmt"
	"math/rand/v2"
	"strconv"

	"github.com/perch/perch/nostr"
)

const (
	eventsPerTick  = 4 // share one created_at, on average
	secondsPerTick = 10
	lateTicks      = 8 // how far out of order an event may arrive

	hashtags       = 500
	notesPerThread = 9 // with the mix in next, a thread gathers about 20 replies, reposts and reactions
	openThreads    = 32

	// The busiest authors repost only at the start, so a common kind is rare for them.
	busyAuthors = 10
	busyReposts = 3
)

// timeline writes unsigned events one after another, each referring to recent ones.
type timeline struct {
	keys  *Keys
	rand  *rand.Rand
	prose *prose

	// Set by newTimeline; a month overrides them.
	authorCount  int
	getCreatedAt func() int64
	pickThread   func() *thread

	written, notes, profiles, followLists int
	reposts                               [busyAuthors]int
	threads                               []*thread
}

type thread struct{ root, latest *nostr.Event }

func newTimeline(cfg Config, keys *Keys) *timeline {
	t := &timeline{keys: keys, rand: rand.New(rand.NewPCG(cfg.Seed, 2)), prose: newProse(cfg.Seed), authorCount: Authors}
	t.getCreatedAt = func() int64 {
		ticksAgo := (cfg.Events-t.written)/eventsPerTick + t.rand.IntN(lateTicks)
		return cfg.Newest - int64(ticksAgo*secondsPerTick)
	}
	t.pickThread = func() *thread { return t.threads[t.rand.IntN(len(t.threads))] }
	return t
}

func (t *timeline) next() *nostr.Event {
	t.written++
	author := zipf(t.rand, Authors)
	switch percent := t.rand.IntN(100); {
	case len(t.threads) == 0:
	case percent < 30:
		return t.reaction(author)
	case percent < 50:
		return t.reply(author)
	case percent < 60:
		return t.zap(author)
	case percent < 66:
		return t.repost(author)
	case percent < 68:
		return t.article(author)
	case percent < 70 && t.followLists < Authors:
		return t.followList()
	case percent < 75 && t.profiles < Authors:
		return t.profile()
	}
	return t.note(author)
}

func (t *timeline) event(author int, kind nostr.Kind, content string, tags ...[]string) *nostr.Event {
	draft := nostr.Draft{CreatedAt: t.getCreatedAt(), Kind: kind, Tags: tags, Content: content}
	return draft.Unsigned(t.keys.PubKey(author))
}

// serial keeps two short events by one author in one second from being the same event.
func (t *timeline) serial() []string { return []string{"nonce", strconv.Itoa(t.written), "0"} }

func (t *timeline) hashtag() []string {
	return []string{"t", DrawHashtag(t.rand)}
}

func (t *timeline) mention() []string {
	return []string{"p", t.keys.PubKey(zipf(t.rand, t.authorCount)).String()}
}

func (t *timeline) about(e *nostr.Event) [][]string {
	return [][]string{{"e", e.ID.String()}, {"p", e.PubKey.String()}, t.serial()}
}

func (t *timeline) note(author int) *nostr.Event {
	tags := [][]string{t.serial()}
	for range t.rand.IntN(4) {
		tags = append(tags, t.hashtag())
	}
	note := t.event(author, KindNote, t.prose.text(170), tags...)
	if t.notes%notesPerThread == 0 {
		t.threads = append(t.threads, &thread{root: note, latest: note})
		t.threads = t.threads[max(len(t.threads)-openThreads, 0):]
	}
	t.notes++
	return note
}

func (t *timeline) reply(author int) *nostr.Event {
	to := t.pickThread()
	tags := [][]string{{"e", to.root.ID.String(), "", "root"}, {"p", to.root.PubKey.String()}, t.serial()}
	if to.latest != to.root && t.rand.IntN(2) == 0 {
		tags = append(tags, []string{"e", to.latest.ID.String(), "", "reply"}, []string{"p", to.latest.PubKey.String()})
	}
	to.latest = t.event(author, KindNote, t.prose.text(90), tags...)
	return to.latest
}

func (t *timeline) reaction(author int) *nostr.Event {
	return t.event(author, KindReaction, "+", t.about(t.pickThread().root)...)
}

func (t *timeline) repost(author int) *nostr.Event {
	if author < busyAuthors {
		if t.reposts[author]++; t.reposts[author] > busyReposts {
			author = busyAuthors + zipf(t.rand, t.authorCount-busyAuthors)
		}
	}
	root := t.pickThread().root
	// The copy's signature is filler, so that ids do not depend on signing.
	copied := root.JSON[:len(root.JSON)-130] + t.prose.hex(128) + `"}`
	return t.event(author, KindRepost, copied, t.about(root)...)
}

func (t *timeline) zap(author int) *nostr.Event {
	root := t.pickThread().root
	invoice := "lnbc210n1" + t.prose.letters("qpzry9x8gf2tvdw0s3jn54khce6mua7l", 280)
	request := fmt.Sprintf(`{"id":%q,"pubkey":%q,"created_at":%d,"kind":9734,"tags":[["e",%q],["p",%q],["amount","21000"]],"content":"","sig":%q}`,
		t.prose.hex(64), t.mention()[1], root.CreatedAt, root.ID, root.PubKey, t.prose.hex(128))
	return t.event(author, KindZap, "", append(t.about(root), []string{"bolt11", invoice}, []string{"description", request})...)
}

func (t *timeline) article(author int) *nostr.Event {
	return t.event(author, KindArticle, t.prose.text(2900),
		[]string{"d", "article-" + strconv.Itoa(t.written)}, []string{"title", t.prose.text(30)}, t.hashtag())
}

// followList gives each author one, the busiest first, so that none is replaced.
func (t *timeline) followList() *nostr.Event {
	tags := make([][]string, 5+t.rand.IntN(100))
	for i := range tags {
		tags[i] = t.mention()
	}
	t.followLists++
	return t.event(t.followLists-1, KindFollows, "", tags...)
}

// profile, like followList, gives each author one.
func (t *timeline) profile() *nostr.Event {
	content := fmt.Sprintf(`{"name":"user%d","about":%s,"picture":"https://media.example/%s.jpg","nip05":"user%[1]d@example.com"}`,
		t.profiles, nostr.AppendString(nil, t.prose.text(140)), t.prose.hex(64))
	t.profiles++
	return t.event(t.profiles-1, KindProfile, content)
}
