// Package query plans and evaluates filters over the posting lists of an [Index].
//
// Each condition of a filter is a [Term]. A search merges the lists of each term
// into a union and intersects the unions, so its cost depends on the filter and
// the result, not on the size of the index. It runs in batches of bounded work,
// between which the index may change.
package query

import (
	"github.com/perch/perch/internal/posting"
	"github.com/perch/perch/nostr"
)

// Index is the storage that a search reads. It must not change during a batch.
type Index interface {
	posting.Events

	// OpenLists visits non-empty lists that together have exactly the events that
	// match term and kinds. nil kinds means all. Two lists may have a common event
	// only if they belong to different tag values or participants.
	OpenLists(term *Term, kinds []nostr.Kind, visit ListVisitor)

	// IsHidden reports whether the event in slot is in the lists but must not be
	// returned. It is called only if IndexState.HasHidden is set, as is CountHidden.
	IsHidden(slot uint32) bool

	// CountHidden counts the hidden matches of filter whose kind is not in
	// excluded. It returns false if that would take more than MaxBatchSteps.
	CountHidden(filter *nostr.Filter, excluded nostr.KindSet) (count int, ok bool)
}

// ListVisitor receives a cursor at the start of a list of length events of one kind.
type ListVisitor func(kind nostr.Kind, cursor posting.Cursor, length uint32)

// IndexState describes an Index for the duration of one batch.
type IndexState struct {
	Version   uint64 // differs from that of the previous batch if its cursors are invalid
	HasHidden bool   // Index.IsHidden may return true
}

// Field is what a Term selects events by.
type Field uint8

// The fields, and the events that each selects.
const (
	FieldNone        Field = iota // all events
	FieldID                       // the id is in Term.IDs
	FieldAuthor                   // the author is in Term.PubKeys
	FieldParticipant              // the author or a p tag is in Term.PubKeys
	FieldTag                      // a tag matches Term.Tag
)

// Term is one condition of a filter.
type Term struct {
	Field   Field
	IDs     []nostr.ID
	PubKeys []nostr.PubKey
	Tag     nostr.TagValues
}
