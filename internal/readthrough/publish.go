package readthrough

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/perch/perch/internal/backend"
	"github.com/perch/perch/internal/refusal"
	"github.com/perch/perch/nostr"
)

// visibilityTimeout bounds how long an OK waits for the event to be readable on this edge and its peers.
const visibilityTimeout = 500 * time.Millisecond

// Publish forwards each write to the archives.
func (b *Backend) Publish(writes []backend.Write) {
	for _, write := range writes {
		b.Workers.Go(func() { // which never fails: a node stops its workers only after its writes
			defer write.Release()
			write.Client.(*client).forwardWrite(write.Event, write.Answer)
		})
	}
}

// forwardWrite answers as soon as one archive has stored the event, else with the refusal that the client can best act on.
func (c *client) forwardWrite(e *nostr.Event, answer func(nostr.Verdict)) {
	b, up := c.backend, c.backend.upstream.Load()
	ctx, cancel := context.WithTimeout(b.Workers.Context, up.settings.ArchiveTimeout)
	defer cancel()
	up.waitForProfiles(ctx)
	archives, err := up.selectWriteTargets(ctx, e.Kind)
	if err != nil {
		answer(b.RefuseUnanswered(err).Verdict())
		return
	}
	verdicts, errs := make([]nostr.Verdict, len(archives)), make([]error, len(archives))
	var answered sync.Once
	runAll(len(archives), func(i int) func() {
		return func() {
			if verdicts[i], errs[i] = c.writeTo(ctx, up, archives[i], e); errs[i] != nil || !verdicts[i].Accepted {
				return
			}
			answered.Do(func() {
				ctx, cancel := context.WithTimeout(b.Workers.Context, visibilityTimeout)
				defer cancel()
				archives[i].awaitEcho(ctx, e, verdicts[i].Prefix() != nostr.PrefixDuplicate)
				b.Peers.AwaitApplied(ctx)
				answer(verdicts[i])
			})
		}
	})
	answered.Do(func() {
		i := slices.IndexFunc(verdicts, func(v nostr.Verdict) bool { return v.Prefix() == nostr.PrefixAuthRequired })
		if i < 0 {
			i = slices.Index(errs, nil)
		}
		if i < 0 {
			answer(b.RefuseUnanswered(errs[0]).Verdict())
			return
		}
		b.Refusals.Record(refusal.ArchiveRefused)
		answer(nostr.ParseRefusal(verdicts[i].Message).Verdict())
	})
}

// writeTo sends an event on the anonymous connection that all writers share,
// or on the dedicated one if the archive needs to know who sends it.
func (c *client) writeTo(ctx context.Context, up *upstream, a *archive, e *nostr.Event) (nostr.Verdict, error) {
	settings, authArchive, isProtected := c.backend.Settings.Load(), c.getAuthArchive(up), e.Protected()
	if isProtected && !a.Profile().Lists(70) { // this archive would take it from anyone
		if err := settings.Rules.RequireAuthor(&c.Identity, e); err != nil {
			switch authArchive {
			case a:
				c.requestChallenge(ctx, up, a)
			case nil:
				c.Identity.SendChallenge()
			}
			return nostr.AsRefusal(err).Verdict(), nil
		}
	}
	if settings.ForwardClientIP == "" && (authArchive != a || (!isProtected && !c.isSignedIn())) {
		verdict, err := a.Publish(ctx, e)
		needsAuth := verdict.Prefix() == nostr.PrefixAuthRequired && !verdict.Accepted && c.Sink != nil
		if err != nil || !needsAuth || c.getAuthArchive(up) != a {
			return verdict, err
		}
	}
	conn, err := c.connectDedicated(ctx, up, a)
	if err != nil {
		return nostr.Verdict{}, err
	}
	return conn.Publish(ctx, e)
}
