package mockrelay

import (
	"cmp"
	"crypto/rand"
	"slices"
	"time"

	"github.com/perch/perch/nostr"
)

func (c *client) sendChallenge() {
	if c.challenge == "" {
		c.challenge = rand.Text()
		c.say(nostr.VerbAuth, c.challenge)
	}
}

// authenticate accepts any key: as on real relays, OK proves only the signature.
func (c *client) authenticate(e *nostr.Event) nostr.Verdict {
	challenge, _ := e.Tag("challenge")
	named, _ := e.Tag("relay")
	ours := func(url string) bool { return nostr.SameRelay(url, named) }
	switch {
	case e.Kind != nostr.KindAuth || !e.Verify():
		return nostr.Verdict{Message: "invalid: not a signed AUTH event"}
	case c.challenge == "" || challenge != c.challenge:
		return nostr.Verdict{Message: "invalid: wrong challenge"}
	case !ours(c.relay.URL()) && !slices.ContainsFunc(c.relay.options.AuthURLs, ours):
		return nostr.Verdict{Message: "invalid: wrong relay"}
	case time.Since(time.Unix(e.CreatedAt, 0)).Abs() > 10*time.Minute:
		return nostr.Verdict{Message: "invalid: wrong time"}
	}
	c.keys = append(slices.Clip(c.keys), e.PubKey)
	return nostr.Verdict{Accepted: true}
}

// membership returns why the client is kept out, or "".
func (c *client) membership() string {
	members := c.relay.options.Members
	switch {
	case members == nil || slices.ContainsFunc(c.keys, func(k nostr.PubKey) bool { return slices.Contains(members, k) }):
		return ""
	case len(c.keys) > 0:
		return "restricted: members only"
	}
	c.sendChallenge()
	return "auth-required: members only"
}

// readRefusal returns why the client may not ask for that, or "".
func (c *client) readRefusal(filters []nostr.Filter) string {
	if reason := c.membership(); reason != "" || len(c.keys) > 0 {
		return reason
	}
	private := c.relay.options.PrivateKinds
	for _, f := range filters {
		public := slices.ContainsFunc(f.Kinds, func(k nostr.Kind) bool { return !private.Has(k) })
		if public || (len(f.Kinds) == 0 && !private.All) {
			return ""
		}
	}
	return c.refusePrivateKinds()
}

// checkCountAccess returns the reason to close a COUNT with those filters, or "".
func (c *client) checkCountAccess(filters []nostr.Filter) string {
	options := &c.relay.options
	listsPrivateKind := func(f nostr.Filter) bool { return slices.ContainsFunc(f.Kinds, options.PrivateKinds.Has) }
	if options.RefusePrivateCounts && len(c.keys) == 0 && slices.ContainsFunc(filters, listsPrivateKind) {
		return c.refusePrivateKinds()
	}
	return c.readRefusal(filters)
}

func (c *client) refusePrivateKinds() string {
	c.sendChallenge()
	return cmp.Or(c.relay.options.Wording.AuthRequired, "auth-required: those kinds are private")
}
