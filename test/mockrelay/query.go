package mockrelay

import (
	"slices"
	"strings"

	"github.com/perch/perch/nostr"
)

// queryPlan separates the filters of a request that run from those that fail.
type queryPlan struct {
	filters []nostr.Filter
	notices []string
	failed  bool
}

// planQuery applies FailQuery and the list limits. It must be called without the lock if FailQuery is set.
func (o *Options) planQuery(request Request) (plan queryPlan) {
	if o.FailQuery != nil && (request.Count || !hasOnlyZeroLimits(request.Filters)) {
		if notice := o.FailQuery(request); notice != "" {
			return queryPlan{notices: []string{notice}, failed: true}
		}
	}
	for _, f := range request.Filters {
		notice := o.checkListLimits(&f)
		if notice == "" || (f.Limit == 0 && !request.Count) {
			plan.filters = append(plan.filters, f)
			continue
		}
		if plan.failed = true; !o.FailSilently {
			plan.notices = append(plan.notices, notice)
		}
	}
	return plan
}

func (c *client) reportFailures(plan queryPlan) {
	if plan.failed {
		c.relay.counters.FailedQueries++
	}
	for _, notice := range plan.notices {
		c.say(nostr.VerbNotice, notice)
	}
}

// checkListLimits returns the error text of khatru's SQL stores for a list that is too long, or "".
func (o *Options) checkListLimits(f *nostr.Filter) string {
	tagValueCount := f.Values() - len(f.IDs) - len(f.Authors) - len(f.Kinds)
	switch {
	case exceedsLimit(len(f.IDs), o.MaxIDs):
		return "too many ids"
	case exceedsLimit(len(f.Authors), o.MaxAuthors):
		return "too many authors"
	case exceedsLimit(len(f.Kinds), o.MaxKinds):
		return "too many kinds"
	case exceedsLimit(tagValueCount, o.MaxTagValues):
		return "too many tag values"
	}
	return ""
}

// matchFilter reports whether e matches f on this relay.
func (o *Options) matchFilter(f *nostr.Filter, e *nostr.Event) bool {
	if o.MissingDIsEmpty && (e.Kind.Replaceable() || e.Kind.Addressable() || slices.Contains(o.ReplaceableKinds, e.Kind)) {
		remaining := *f
		remaining.Tags = slices.DeleteFunc(slices.Clone(f.Tags), func(t nostr.TagValues) bool {
			return t.Name == "d" && slices.Contains(t.Values, "")
		})
		return remaining.Match(e)
	}
	return f.Match(e)
}

// matchStored reports whether a stored query for f selects e.
func (o *Options) matchStored(f *nostr.Filter, e *nostr.Event) bool {
	if !o.SubstringTagMatch || len(f.Tags) == 0 {
		return o.matchFilter(f, e)
	}
	remaining := *f
	remaining.Tags = nil
	if !remaining.Match(e) {
		return false
	}
	_, tagsJSON, _ := strings.Cut(e.JSON, `,"tags":`)
	tagsJSON, _, _ = strings.Cut(tagsJSON, `,"content":`)
	return !slices.ContainsFunc(f.Tags, func(t nostr.TagValues) bool {
		return !slices.ContainsFunc(t.Values, func(value string) bool { return strings.Contains(tagsJSON, value) })
	})
}

func hasOnlyZeroLimits(filters []nostr.Filter) bool {
	return !slices.ContainsFunc(filters, func(f nostr.Filter) bool { return f.Limit != 0 })
}

func isScraperFilter(f nostr.Filter) bool {
	conditionCount := 0
	for _, present := range []bool{f.Authors != nil, f.Kinds != nil, len(f.Tags) > 0} {
		if present {
			conditionCount++
		}
	}
	return f.IDs == nil && conditionCount < 2
}
