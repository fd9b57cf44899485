package cache

import (
	"iter"
	"slices"

	"github.com/perch/perch/internal/posting"
	"github.com/perch/perch/internal/query"
	"github.com/perch/perch/nostr"
)

// Outcome is the result of inserting an event.
type Outcome uint8

// The outcomes. Only Stored adds an event.
const (
	Stored     Outcome = iota
	Duplicate          // it is stored already
	Superseded         // a later version is known
	Deleted            // its author, or a gift wrap's recipient, deleted it or vanished
	Expired
	Ephemeral
	Full // an archive has reached its budget; a deletion still removes the stored events that it names
)

func (o Outcome) String() string {
	return [...]string{"stored", "duplicate", "superseded", "deleted", "expired", "ephemeral", "full"}[o]
}

// allRelays addresses a vanish request to every relay.
const allRelays = "ALL_RELAYS"

// isDeletionKind reports whether events of kind k delete others. They cannot be deleted themselves.
func isDeletionKind(k nostr.Kind) bool { return k == nostr.KindDeletion || k == nostr.KindVanish }

// getReplacedKey returns the key of the tombstone for a version that was seen but not stored. The
// key of the address itself is used by deletions.
func (h *hasher) getReplacedKey(a nostr.Address) uint64 { return max(1, ^h.getAddressKey(a)) }

// classifyAt returns the outcome of storing e at the time now.
func (c *contents) classifyAt(e *nostr.Event, now second) Outcome {
	if e.Expiration() <= int64(now) {
		return Expired
	}
	return c.classifyInsert(e)
}

// classifyInsert returns the outcome of storing e, ignoring its expiration.
func (c *contents) classifyInsert(e *nostr.Event) Outcome {
	switch {
	case e.Kind.Ephemeral():
		return Ephemeral
	case c.findSlotByID(&e.ID) != 0:
		return Duplicate
	case c.tombstones.hasAny() && (c.isVanished(e) || c.isDeleted(e)):
		return Deleted
	}
	a, ok := e.Address()
	if !ok {
		return c.checkMarkers(e)
	}
	if c.tombstones.hides(c.hash.getAddressKey(a), e) {
		return Deleted
	}
	if slot := c.findSlotByAddress(a); slot != 0 && nostr.NewestFirst(&c.records.get(slot).Event, e) < 0 ||
		c.tombstones.hides(c.hash.getReplacedKey(a), e) {
		return Superseded
	}
	return c.checkMarkers(e)
}

// isVanished reports whether a vanish request by an owner of e applies to it. The requests
// themselves are exempt.
func (c *contents) isVanished(e *nostr.Event) bool {
	return e.Kind != nostr.KindVanish && anyOwner(e, func(owner nostr.PubKey) bool {
		return c.tombstones.hides(c.hash.getAuthorKey(&owner), e)
	})
}

// isDeleted reports whether an owner of e has deleted it by id.
func (c *contents) isDeleted(e *nostr.Event) bool {
	return !isDeletionKind(e.Kind) && anyOwner(e, func(owner nostr.PubKey) bool {
		return c.tombstones.hides(c.hash.getDeletionKey(e.ID, owner), e)
	})
}

// anyOwner tests the keys that may delete e: its author and, since a gift wrap is signed with a
// one-time key, its recipients (NIP-59).
func anyOwner(e *nostr.Event, test func(nostr.PubKey) bool) bool {
	if e.Kind == nostr.KindGiftWrap {
		for name, value := range e.Tags() {
			if name != "p" {
				continue
			}
			if recipient, err := nostr.ParsePubKey(value); err == nil && test(recipient) {
				return true
			}
		}
	}
	return test(e.PubKey)
}

// isOwner is anyOwner for one key and a stored event. It uses the index, so that a deletion with
// many tags does not cause a scan of a long gift wrap for each.
func (c *contents) isOwner(key *nostr.PubKey, slot uint32) bool {
	r := c.records.get(slot)
	owns := r.PubKey == *key
	if !owns && r.Kind == nostr.KindGiftWrap {
		c.openWraps(key, func(_ nostr.Kind, cursor posting.Cursor, _ uint32) {
			owns = owns || cursor.Seek(posting.Bound{Time: r.CreatedAt, ID: &r.ID}, &c.records) && cursor.Current().Slot == slot
		})
	}
	return owns
}

func (c *contents) openWraps(recipient *nostr.PubKey, visit query.ListVisitor) {
	c.index.open(c.index.refs.get(c.hash.getRecipientKey(recipient)), []nostr.Kind{nostr.KindGiftWrap}, visit)
}

// isVanishRequest reports whether e is a vanish request addressed to this node.
func (c *contents) isVanishRequest(e *nostr.Event) bool {
	if e.Kind != nostr.KindVanish {
		return false
	}
	for name, value := range e.Tags() {
		named := func(url string) bool { return nostr.SameRelay(url, value) }
		if name == "relay" && (value == allRelays || slices.ContainsFunc(c.relayURLs, named)) {
			return true
		}
	}
	return false
}

// deletionTarget is one target of a deletion or a vanish request.
type deletionTarget struct {
	key uint64 // of its tombstone
	cutoff
	slot uint32 // the stored event that a deletion removes, or 0
}

// listTargets yields the targets of e. The loop body may change the contents.
func (c *contents) listTargets(e *nostr.Event) iter.Seq[deletionTarget] {
	return func(yield func(deletionTarget) bool) {
		if c.isVanishRequest(e) {
			yield(deletionTarget{key: c.hash.getAuthorKey(&e.PubKey), cutoff: getCutoffThrough(e.CreatedAt)})
		}
		if e.Kind != nostr.KindDeletion {
			return
		}
		for name, value := range e.Tags() {
			if target, ok := c.parseTarget(e, name, value); ok && !yield(target) {
				return
			}
		}
	}
}

// parseTarget parses one tag of the deletion e.
func (c *contents) parseTarget(e *nostr.Event, name, value string) (target deletionTarget, ok bool) {
	switch name {
	case "e":
		id, err := nostr.ParseID(value)
		ok = err == nil
		target = deletionTarget{c.hash.getDeletionKey(id, e.PubKey), getCutoffThrough(nostr.MaxTimestamp), c.findSlotByID(&id)}
	case "a":
		a, valid := nostr.ParseAddress(value)
		ok = valid && a.PubKey == e.PubKey
		target = deletionTarget{c.hash.getAddressKey(a), getCutoffThrough(e.CreatedAt), c.findSlotByAddress(a)}
	}
	if target.slot != 0 {
		stored := &c.records.get(target.slot).Event
		if !c.isOwner(&e.PubKey, target.slot) || isDeletionKind(stored.Kind) || !target.hides(getCutoffAfter(stored)) {
			target.slot = 0
		}
	}
	return target, ok
}

// findVanishedSlots returns the slots of the indexed events that the vanish request e removes.
func (c *contents) findVanishedSlots(e *nostr.Event) (slots []uint32) {
	if !c.isVanishRequest(e) {
		return nil
	}
	collect := func(kind nostr.Kind, cursor posting.Cursor, _ uint32) {
		for more := kind != nostr.KindVanish && cursor.Seek(posting.Bound{Time: e.CreatedAt}, nil); more; more = cursor.Next() {
			slots = append(slots, cursor.Current().Slot)
		}
	}
	c.index.open(c.index.refs.get(c.hash.getAuthorKey(&e.PubKey)), nil, collect)
	c.openWraps(&e.PubKey, collect)
	slices.Sort(slots)
	return slices.Compact(slots)
}

// findDeletedSlots returns the distinct slots of the stored events that e deletes.
func (c *contents) findDeletedSlots(e *nostr.Event) []uint32 {
	slots := c.findVanishedSlots(e)
	for target := range c.listTargets(e) {
		if target.slot != 0 {
			slots = append(slots, target.slot)
		}
	}
	slices.Sort(slots)
	return slices.Compact(slots)
}
