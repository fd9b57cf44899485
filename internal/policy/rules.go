// Package policy decides who may read and write what. It does no I/O.
package policy

import (
	"slices"
	"strings"
	"time"

	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// Rules are a node's access settings. They do not change: a reload makes new ones.
type Rules struct {
	Private nostr.KindSet
	// Members is nil unless the node is for members only.
	Members map[nostr.PubKey]bool
	// RelayURLs are the names that clients may sign for, the public URL first.
	RelayURLs     []string
	MaxEventBytes int
	MaxFuture     time.Duration

	Now      func() time.Time
	Refusals *refusal.Recorder
}

// IsAdmitted reports whether the client may use the node at all.
func (r *Rules) IsAdmitted(id *Identity) bool {
	return r.Members == nil || slices.ContainsFunc(id.Keys(), func(key nostr.PubKey) bool { return r.Members[key] })
}

// MayRead reports whether the client may read the event.
func (r *Rules) MayRead(id *Identity, e *nostr.Event) bool {
	return r.IsAdmitted(id) && (!r.Private.Has(e.Kind) || e.Involves(id.Keys()))
}

// RequireMember refuses a client that is not admitted, and challenges an anonymous one.
func (r *Rules) RequireMember(id *Identity) error {
	switch {
	case r.IsAdmitted(id):
		return nil
	case len(id.Keys()) > 0:
		return r.Refusals.Refuse(refusal.NotAMember, nostr.PrefixRestricted, "this relay is for its members only")
	}
	id.SendChallenge()
	return r.Refusals.Refuse(refusal.AuthRequired, nostr.PrefixAuthRequired, "this relay is for its members only")
}

// CheckPrivateKinds challenges an anonymous client that names a private kind, and refuses it if it names no other.
func (r *Rules) CheckPrivateKinds(id *Identity, filters []nostr.Filter) error {
	isPublic := func(k nostr.Kind) bool { return !r.Private.Has(k) }
	anyPrivate, allPrivate := r.Private.All, true
	for i := range filters {
		kinds := filters[i].Kinds
		anyPrivate = anyPrivate || slices.ContainsFunc(kinds, r.Private.Has)
		allPrivate = allPrivate && (r.Private.All || (len(kinds) > 0 && !slices.ContainsFunc(kinds, isPublic)))
	}
	if !anyPrivate || len(id.Keys()) > 0 {
		return nil
	}
	if id.SendChallenge(); allPrivate {
		return r.Refusals.Refuse(refusal.AuthRequired, nostr.PrefixAuthRequired, "these kinds are shown only to their author and recipients")
	}
	return nil
}

// CheckEvent refuses an event that no relay should take, whoever sends it.
func (r *Rules) CheckEvent(e *nostr.Event) error {
	switch now := r.Now(); {
	case len(e.JSON) > r.MaxEventBytes:
		return r.Refusals.Refuse(refusal.MessageTooLarge, nostr.PrefixInvalid, "the event is over the limit of %d bytes (max-message)", r.MaxEventBytes)
	case e.Kind == nostr.KindAuth:
		return r.Refusals.Refuse(refusal.AuthEvent, nostr.PrefixInvalid, "kind 22242 is sent with AUTH, and never published")
	case e.CreatedAt > now.Add(r.MaxFuture).Unix():
		return r.Refusals.Refuse(refusal.MaxFuture, nostr.PrefixInvalid, "created_at is more than %s ahead (max-future)", r.MaxFuture)
	case e.Expiration() <= now.Unix():
		return r.Refusals.Refuse(refusal.Expired, nostr.PrefixInvalid, "the event has expired")
	}
	return nil
}

// RequireAuthor refuses a protected event from anyone but its authenticated author (NIP-70).
func (r *Rules) RequireAuthor(id *Identity, e *nostr.Event) error {
	if slices.Contains(id.Keys(), e.PubKey) || !e.Protected() {
		return nil
	}
	prefix := nostr.PrefixAuthRequired
	if len(id.Keys()) > 0 {
		prefix = nostr.PrefixRestricted
	}
	return r.Refusals.Refuse(refusal.Protected, prefix, "this event is protected: only its author may publish it")
}

// CheckRepost refuses a repost that embeds a protected event (NIP-70).
func (r *Rules) CheckRepost(e *nostr.Event) error {
	if (e.Kind == 6 || e.Kind == 16) && strings.Contains(e.JSON, `\"-\"`) {
		if embedded, err := nostr.ParseEvent([]byte(e.Content())); err == nil && embedded.Protected() {
			return r.Refusals.Refuse(refusal.Protected, nostr.PrefixBlocked, "a repost must not embed a protected event")
		}
	}
	return nil
}
