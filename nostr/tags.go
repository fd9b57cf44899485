package nostr

import (
	"cmp"
	"iter"
	"slices"
	"strconv"
	"strings"
)

// tagReader walks the canonical form of an event's tags without allocating,
// unless a string holds an escape.
type tagReader struct{ rest string }

func (e *Event) tagReader() tagReader {
	rest := e.JSON[createdAtOffset:]
	return tagReader{rest[strings.IndexByte(rest, '[')+1:]}
}

// nextTag enters the next tag. The one before must have been read to its end.
func (r *tagReader) nextTag() bool {
	r.rest = strings.TrimPrefix(r.rest, ",")
	if r.rest[0] != '[' {
		return false
	}
	r.rest = r.rest[1:]
	return true
}

// nextItem returns the tag's next string, still quoted, or "" as it leaves the tag.
func (r *tagReader) nextItem() string {
	rest := r.rest
	switch rest[0] {
	case ']':
		r.rest = rest[1:]
		return ""
	case ',':
		rest = rest[1:]
	}
	for end := 1; ; end++ {
		end += strings.IndexByte(rest[end:], '"')
		backslashes := 0
		for rest[end-1-backslashes] == '\\' {
			backslashes++
		}
		if backslashes%2 == 0 {
			r.rest = rest[end+1:]
			return rest[:end+1]
		}
	}
}

// readPair reads the current tag and returns its first two strings, still quoted; "" for
// one that it lacks.
func (r *tagReader) readPair() (name, value string) {
	if name = r.nextItem(); name != "" {
		value = r.nextItem()
	}
	for more := value != ""; more; {
		more = r.nextItem() != ""
	}
	return name, value
}

// Tags yields the name and first value of each tag that has both: what filters
// match. The strings may share the event's memory.
func (e *Event) Tags() iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		for r := e.tagReader(); r.nextTag(); {
			if name, value := r.readPair(); value != "" && !yield(unquote(name), unquote(value)) {
				return
			}
		}
	}
}

// tagValues is Tags for one name. It does not decode the other tags' values.
func (e *Event) tagValues(name string) iter.Seq[string] {
	return func(yield func(value string) bool) {
		for r := e.tagReader(); r.nextTag(); {
			if quotedName, value := r.readPair(); value != "" && unquote(quotedName) == name && !yield(unquote(value)) {
				return
			}
		}
	}
}

// AllTags yields each tag whole. The slice is reused between tags.
func (e *Event) AllTags() iter.Seq[[]string] {
	return func(yield func([]string) bool) {
		tag := make([]string, 0, 8)
		for r := e.tagReader(); r.nextTag(); tag = tag[:0] {
			for item := r.nextItem(); item != ""; item = r.nextItem() {
				tag = append(tag, unquote(item))
			}
			if !yield(tag) {
				return
			}
		}
	}
}

// Tag returns the first value of the first tag with that name, "" if the tag
// has none, and whether there is such a tag.
func (e *Event) Tag(name string) (value string, found bool) {
	for r := e.tagReader(); r.nextTag(); {
		if quotedName, quotedValue := r.readPair(); quotedName != "" && unquote(quotedName) == name {
			return unquote(cmp.Or(quotedValue, `""`)), true
		}
	}
	return "", false
}

// Expiration returns the time from which the event is no longer served
// (NIP-40), or Forever. The expiration tag does not apply to ephemeral kinds.
func (e *Event) Expiration() int64 {
	if value, found := e.Tag("expiration"); found && !e.Kind.Ephemeral() {
		if at, err := strconv.ParseInt(value, 10, 64); err == nil {
			return at
		}
	}
	return Forever
}

// Protected reports whether only its authenticated author may publish the
// event (NIP-70).
func (e *Event) Protected() bool {
	_, found := e.Tag("-")
	return found
}

// Involves reports whether one of the keys wrote the event or is named in a p tag.
func (e *Event) Involves(keys []PubKey) bool {
	if isAuthor := slices.Contains(keys, e.PubKey); isAuthor || len(keys) == 0 {
		return isAuthor
	}
	for value := range e.tagValues("p") {
		var named PubKey
		if decodeHex(named[:], value) && slices.Contains(keys, named) {
			return true
		}
	}
	return false
}
