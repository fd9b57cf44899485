package workload

import (
	"iter"
	"slices"

	"github.com/perch/perch/nostr"
)

// MonthSeconds is the time span of the events of StreamMonth.
const MonthSeconds = 30 * 24 * 3600

// The replaceable kinds that only StreamMonth generates.
const (
	KindMutes    nostr.Kind = 10000
	KindRelays   nostr.Kind = 10002
	KindDMRelays nostr.Kind = 10050
)

const (
	fullActivityCount = 254_000 // with the profiles and lists, 235 MB
	giftWrapPercent   = 6
)

// month generates the unsigned events of a population.
type month struct {
	*timeline
	population *Population
	// targets has an entry for each note and for each reference to one, oldest first.
	targets       []*thread
	giftWrapCount int
}

// StreamMonth yields the signed events of the month that ends at newest: a profile for each user,
// lists for each visitor, and then all activity, oldest first. None replaces another.
func (p *Population) StreamMonth(newest int64) iter.Seq[*nostr.Event] {
	return func(yield func(*nostr.Event) bool) {
		activityCount := p.applyScale(fullActivityCount)
		// The keys after the users' are the one-time keys of gift wraps.
		keys := NewKeys(p.seed, p.userCount+activityCount*giftWrapPercent/100+1)
		m := &month{timeline: newTimeline(Config{Seed: p.seed}, keys), population: p}
		m.authorCount, m.pickThread = p.userCount, m.pickTarget

		m.getCreatedAt = func() int64 { return newest - m.rand.Int64N(MonthSeconds) }
		events := m.generateReplaceables()
		m.getCreatedAt = func() int64 { return newest - MonthSeconds*int64(activityCount-m.written)/int64(activityCount) }
		for range activityCount {
			events = append(events, m.generateActivity())
		}
		for batch := range slices.Chunk(events, signedAtOnce) {
			for _, e := range keys.Sign(batch) {
				if !yield(e) {
					return
				}
			}
		}
	}
}

func (m *month) generateReplaceables() (events []*nostr.Event) {
	for range m.authorCount {
		events = append(events, m.profile())
	}
	for i, user := range m.population.Visitors {
		var follows [][]string
		for _, key := range m.population.GetFollows(user) {
			follows = append(follows, []string{"p", key.String()})
		}
		events = append(events, m.event(user, KindFollows, "", follows...),
			m.event(user, KindRelays, "", []string{"r", "wss://one.example"}, []string{"r", "wss://two.example"}))
		if i%2 == 0 { // the other visitors' queries for these kinds match nothing
			events = append(events, m.event(user, KindMutes, "", m.mention(), m.mention()),
				m.event(user, KindDMRelays, "", []string{"relay", "wss://one.example"}))
		}
	}
	return events
}

func (m *month) generateActivity() *nostr.Event {
	m.written++
	if m.giftWrapCount < m.written*giftWrapPercent/100 {
		return m.generateGiftWrap()
	}
	author := zipf(m.rand, m.authorCount)
	switch percent := m.rand.IntN(100 - giftWrapPercent); {
	case len(m.targets) == 0:
	case percent < 20:
		return m.reply(author)
	case percent < 20+37:
		return m.reaction(author)
	case percent < 20+37+6:
		return m.repost(author)
	case percent < 20+37+6+6:
		return m.zap(author)
	}
	note := m.note(author)
	m.targets = append(m.targets, &thread{root: note, latest: note})
	return note
}

// pickTarget favours recent notes, and notes that were recently referenced.
func (m *month) pickTarget() *thread {
	target := m.targets[len(m.targets)-1-zipf(m.rand, len(m.targets))]
	m.targets = append(m.targets, target)
	return target
}

func (m *month) generateGiftWrap() *nostr.Event {
	const base64Alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
	oneTimeKey := m.authorCount + m.giftWrapCount
	m.giftWrapCount++
	recipient := m.keys.PubKey(m.population.Visitors[m.rand.IntN(len(m.population.Visitors))])
	return m.event(oneTimeKey, nostr.KindGiftWrap, m.prose.letters(base64Alphabet, 1200), []string{"p", recipient.String()})
}
