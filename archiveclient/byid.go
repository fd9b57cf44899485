package archiveclient

import (
	"context"
	"slices"

	"github.com/perch/perch/nostr"
)

// A filter that lists its events, by id or by address, is complete once they are all found.

// hasEveryAddress reports whether r has an event for each address that its filter can match.
func hasEveryAddress(r *reply) bool {
	f := &r.filter
	var dValues []string
	if i := slices.IndexFunc(f.Tags, func(t nostr.TagValues) bool { return t.Name == "d" }); i >= 0 {
		dValues = f.Tags[i].Values
	}
	isUnbounded := func(k nostr.Kind) bool { return !k.Replaceable() && (!k.Addressable() || len(dValues) != 1) }
	if len(f.Kinds) == 0 || len(f.Authors) == 0 || slices.ContainsFunc(f.Kinds, isUnbounded) {
		return false
	}
	found := map[nostr.Address]bool{}
	for _, e := range r.Events {
		// A d tag other than the first matches the filter without being the address.
		if address, _ := e.Address(); e.Kind.Replaceable() || address.D == dValues[0] {
			found[address] = true
		}
	}
	return len(found) == len(f.Kinds)*len(f.Authors)
}

func (p *pager) readIDs(ctx context.Context, ids []nostr.ID) error {
	r := p.newReply(nostr.All())
	r.filter.IDs = ids
	r.Events, r.err = p.fetchByIDs(ctx, ids, p.profile.MaxIDs())
	p.emit(r, r.err == nil, 0)
	return r.err
}

// fetchByIDs requests chunkSize ids at a time, and the missing ones again until a page is empty.
func (p *pager) fetchByIDs(ctx context.Context, ids []nostr.ID, chunkSize int) (events []*nostr.Event, err error) {
	for chunk := range slices.Chunk(ids, chunkSize) {
		for missing := nostr.ByIDs(slices.Clone(chunk)...); len(missing.IDs) > 0; {
			missing.Limit = p.profile.MaxLimit
			r := p.fetch(ctx, missing)
			if isListTooLong(r.err) && len(missing.IDs) > 1 {
				r.Events, r.err = p.fetchByIDs(ctx, missing.IDs, (len(missing.IDs)+1)/2)
				r.Hints = nostr.Finish
			}
			if events = append(events, r.Events...); r.err != nil {
				return events, r.err
			}
			if len(r.Events) == 0 || r.Hints.Has(nostr.Finish) {
				break
			}
			missing = ExcludeIDs(missing, r.Events)
		}
	}
	return events, nil
}

// ExcludeIDs returns f without the ids of events.
func ExcludeIDs(f nostr.Filter, events []*nostr.Event) nostr.Filter {
	if f.IDs == nil {
		return f
	}
	found := make(map[nostr.ID]bool, len(events))
	for _, e := range events {
		found[e.ID] = true
	}
	f.IDs = slices.DeleteFunc(slices.Clone(f.IDs), func(id nostr.ID) bool { return found[id] })
	return f
}
