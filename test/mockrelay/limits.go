package mockrelay

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/perch/perch/nostr"
)

// exceedsLimit reports whether value is above limit. A limit of 0 is no limit.
func exceedsLimit(value, limit int) bool { return limit > 0 && value > limit }

// admitMessage applies MaxMessages over a sliding window.
func (r *Relay) admitMessage(verb nostr.Verb) bool {
	if r.options.MaxMessages == 0 {
		return true
	}
	if !r.options.RateLimitPerVerb {
		verb = ""
	}
	window := r.options.getMessageWindow()
	times := slices.DeleteFunc(r.messageTimes[verb], func(t time.Time) bool { return time.Since(t) >= window })
	admitted := len(times) < r.options.MaxMessages
	if admitted {
		times = append(times, time.Now())
	}
	r.messageTimes[verb] = times
	return admitted
}

func (o *Options) getMessageWindow() time.Duration { return cmp.Or(o.MessageWindow, time.Minute) }

func (c *client) refuseRateLimited(m nostr.ClientMessage) {
	r := c.relay
	r.counters.RateLimited++
	if !r.options.RateLimitPerVerb || (m.Verb != nostr.VerbReq && m.Verb != nostr.VerbCount) {
		c.say(nostr.VerbNotice, "rate limited")
		return
	}
	delete(c.subs, m.Sub)
	backoff := r.options.getMessageWindow() - time.Since(r.messageTimes[m.Verb][0])
	c.say(nostr.VerbClosed, m.Sub, "rate-limited: slow down", strconv.FormatInt(max(1, backoff.Milliseconds()), 10))
}

// validateRequest returns the CLOSED reason for a REQ or COUNT that violates MaxFilters or
// RefuseUnknownFields, in strfry's wording, or "".
func (o *Options) validateRequest(m nostr.ClientMessage, parseErr error) string {
	const prefix = "ERROR: bad req: "
	switch {
	case (m.Verb != nostr.VerbReq && m.Verb != nostr.VerbCount) || m.Sub == "":
		return ""
	case exceedsLimit(len(m.Filters), o.MaxFilters):
		return prefix + "arr too big"
	case !o.RefuseUnknownFields:
		return ""
	case parseErr != nil:
		return prefix + "error parsing " + parseErr.Error()
	}
	for _, f := range m.Filters {
		if reason := validateFilter(&f); reason != "" {
			return prefix + reason
		}
	}
	return ""
}

// listExtensionFields returns the sorted names of the fields of f that NIP-01 does not define.
func listExtensionFields(f *nostr.Filter) []string {
	fields := map[string]json.RawMessage{}
	_ = json.Unmarshal([]byte("{"+f.Extra+"}"), &fields) // the filter parser has validated Extra
	for _, t := range f.AllOf {
		fields["&"+t.Name] = nil
	}
	return slices.Sorted(maps.Keys(fields))
}

func validateFilter(f *nostr.Filter) string {
	const maxTagConditions, maxTagValueBytes, maxListBytes, hashBytes = 3, 255, 65535, 32
	switch unknown := listExtensionFields(f); {
	case len(unknown) > 0:
		return "unrecognised filter item: " + unknown[0]
	case len(f.IDs)*hashBytes > maxListBytes:
		return "error parsing ids: total filter items too large"
	case len(f.Authors)*hashBytes > maxListBytes:
		return "error parsing authors: total filter items too large"
	case len(f.Tags) > maxTagConditions:
		return "too many tags in filter"
	}
	for _, t := range f.Tags {
		prefix := "error parsing #" + t.Name + ": "
		for _, value := range t.Values {
			_, hexErr := nostr.ParseID(value)
			switch {
			case len(t.Name) != 1:
				return prefix + "unindexed tag filter"
			case (t.Name == "e" || t.Name == "p") && hexErr != nil:
				return prefix + "filter item too small"
			case len(value) > maxTagValueBytes:
				return prefix + "filter item too large"
			}
		}
	}
	return ""
}
