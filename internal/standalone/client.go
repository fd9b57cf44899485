package standalone

import (
	"context"
	"iter"

	"github.com/perch/perch/cache"
	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/live"
	"github.com/perch/perch/internal/policy"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

const (
	// A follower further behind than maxReplayEvents is not resumed: revalidating what it needs is cheaper.
	maxReplayEvents = 100_000
	replayChunkSize = 512
	// maxVanishBytes bounds a request to vanish from a client that is not a member.
	maxVanishBytes = 8 << 10
)

// client implements backend.Client.
type client struct {
	backend  *Backend
	identity *policy.Identity
}

// Connect implements backend.Backend.
func (b *Backend) Connect(caller *backend.Caller) backend.Client { return &client{b, &caller.Identity} }

func (c *client) getRules() *policy.Rules { return &c.backend.Settings.Load().Rules }

func (c *client) getView() *cache.View {
	return &cache.View{Private: c.getRules().Private, Keys: c.identity.Keys()}
}

func (c *client) Lookup(dst []*nostr.Event, request backend.Request, index int) ([]*nostr.Event, nostr.Hints) {
	events, more := c.backend.Store.Query(dst, &request.Filters[index], c.getView())
	if more {
		return events, nostr.More
	}
	return events, nostr.Finish
}

// Fetch is reached only if a lookup was cancelled, since no other is incomplete.
func (c *client) Fetch(context.Context, backend.Request) iter.Seq2[backend.Part, error] {
	return func(yield func(backend.Part, error) bool) { yield(backend.Part{}, live.ErrClosed) }
}

func (c *client) Count(ctx context.Context, filters []nostr.Filter) (int64, bool, error) {
	count, err := c.backend.Store.Count(ctx, filters, c.getView())
	return int64(count), false, err
}

func (c *client) OpenSync(ctx context.Context, f nostr.Filter) (source backend.SyncSource, err error) {
	store := c.backend.Store
	source = backend.SyncSource{Events: store.Each(&f, c.getView()), Size: f.Limit}
	if f.Limit == nostr.NoLimit || f.Limit > c.backend.Settings.Load().MaxLimit {
		if source.Size, err = store.Count(ctx, []nostr.Filter{f}, c.getView()); f.Limit != nostr.NoLimit {
			source.Size = min(source.Size, f.Limit)
		}
	}
	return source, err
}

func (c *client) Follow(sub *live.Subscription, cursor string) error {
	b := c.backend
	b.Hub.AddFeed(sub)
	position := b.getCursor() // whatever was published before the subscription opened is in the store
	var answer live.Answer
	seq, ok := backend.ParseCursor(cursor, b.Store.ID())
	if last := b.Store.LastSeq(); ok && seq <= last && last-seq <= maxReplayEvents && seq >= b.Store.ReplayableFrom() {
		c.replay(sub, seq, last)
		answer.Hints = nostr.Resumed
	}
	sub.Finish(answer)
	sub.SendPosition(position)
	return nil
}

func (c *client) replay(sub *live.Subscription, afterSeq, lastSeq uint64) {
	var entries []cache.Entry
	var events []*nostr.Event
	for afterSeq < lastSeq {
		if entries = c.backend.Store.Scan(entries[:0], afterSeq, replayChunkSize); len(entries) == 0 {
			return
		}
		events, afterSeq = events[:0], entries[len(entries)-1].Seq
		for _, entry := range entries {
			if c.MayReceive(entry.Event) {
				events = append(events, entry.Event)
			}
		}
		sub.Replay(events)
	}
}

func (c *client) EstimateBytes() int { return 0 }
func (c *client) Close()             {}

func (c *client) MayReceive(e *nostr.Event) bool { return c.getRules().MayRead(c.identity, e) }
func (c *client) MayReadStore() bool             { return c.getRules().IsAdmitted(c.identity) }
func (c *client) IsPrivate() bool                { return len(c.identity.Keys()) > 0 || c.getRules().Members != nil }

func (c *client) Greet() {
	if c.getRules().Members != nil {
		c.identity.SendChallenge()
	}
}

func (c *client) Authenticate(context.Context, *nostr.Event) nostr.Verdict {
	return c.getRules().RefuseCredential("challenge: is not the one sent on this connection").Verdict()
}

func (c *client) CheckRead(filters []nostr.Filter) error {
	rules := c.getRules()
	if err := rules.RequireMember(c.identity); err != nil {
		return err
	}
	for i := range filters {
		if extra := filters[i].Extra; extra != "" {
			return rules.Refusals.Refuse(refusal.UnsupportedFilter, nostr.PrefixUnsupported, "this relay cannot filter by %.80s", extra)
		}
	}
	return rules.CheckPrivateKinds(c.identity, filters)
}

func (c *client) CheckWrite(e *nostr.Event) error {
	rules := c.getRules()
	err := rules.CheckRepost(e)
	if err == nil && rules.Members != nil && !c.isVanishRequestOfAuthor(e) {
		err = rules.RequireMember(c.identity)
	}
	if err != nil {
		return err
	}
	if err = rules.RequireAuthor(c.identity, e); err != nil {
		c.identity.SendChallenge()
	}
	return err
}

// isVanishRequestOfAuthor reports whether the event asks this relay to erase someone
// whose events it stores, which NIP-62 allows even a former member. The signature is
// checked first, so that the answer tells nobody else who has written here.
func (c *client) isVanishRequestOfAuthor(e *nostr.Event) bool {
	store := c.backend.Store
	if len(e.JSON) > maxVanishBytes || !store.IsVanishRequest(e) || !e.Verify() {
		return false
	}
	written := nostr.All()
	written.Authors, written.Until = []nostr.PubKey{e.PubKey}, e.CreatedAt
	for stored := range store.Each(&written, nil) {
		if stored.Kind != nostr.KindVanish {
			return true
		}
	}
	return false
}

func (c *client) CheckReload() error {
	if !c.MayReadStore() {
		return nostr.Refuse(nostr.PrefixRestricted, "you are no longer a member of this relay")
	}
	return nil
}
