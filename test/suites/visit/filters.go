package visit

import (
	"fmt"
	"slices"

	"github.com/perch/perch/nostr"
	"github.com/perch/perch/test/workload"
)

var (
	listKinds     = []nostr.Kind{workload.KindProfile, workload.KindFollows, workload.KindMutes, workload.KindRelays, workload.KindDMRelays}
	profileKinds  = []nostr.Kind{workload.KindProfile}
	noteKinds     = []nostr.Kind{workload.KindNote}
	feedKinds     = []nostr.Kind{workload.KindNote, workload.KindRepost}
	reactionKinds = []nostr.Kind{workload.KindRepost, workload.KindReaction, workload.KindZap}
	mentionKinds  = slices.Concat(noteKinds, reactionKinds)
)

func filterByAuthors(kinds []nostr.Kind, limit int, authors ...nostr.PubKey) nostr.Filter {
	f := nostr.All()
	f.Kinds, f.Limit, f.Authors = slices.Clone(kinds), limit, slices.Clone(authors)
	f.Normalize()
	return f
}

func filterByTag(kinds []nostr.Kind, limit int, name string, values ...string) nostr.Filter {
	f := nostr.All()
	f.Kinds, f.Limit, f.Tags = slices.Clone(kinds), limit, []nostr.TagValues{{Name: name, Values: slices.Clone(values)}}
	f.Normalize()
	return f
}

func formatAll[T fmt.Stringer](values []T) (texts []string) {
	for _, value := range values {
		texts = append(texts, value.String())
	}
	return texts
}

func getIDs(events []*nostr.Event) (ids []nostr.ID) {
	for _, e := range events {
		ids = append(ids, e.ID)
	}
	return ids
}

func getAuthors(events []*nostr.Event) (authors []nostr.PubKey) {
	for _, e := range events {
		authors = append(authors, e.PubKey)
	}
	return authors
}

// parseTags returns the valid values of the events' tags with that name.
func parseTags[T any](name string, parse func(string) (T, error), events ...*nostr.Event) (values []T) {
	for _, e := range events {
		for tagName, text := range e.Tags() {
			if tagName != name {
				continue
			}
			if value, err := parse(text); err == nil {
				values = append(values, value)
			}
		}
	}
	return values
}
