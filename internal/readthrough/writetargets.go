package readthrough

import (
	"context"
	"slices"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
)

// protection is how well an archive is known to keep a kind from anonymous readers.
type protection int

const (
	protectionNone     protection = iota
	protectionUnknown             // the archive has never been reached
	protectionPossible            // it uses AUTH, and has not served the kind in public
	protectionProven              // it has refused the kind
)

// selectWriteTargets returns the archives that protect the kind best, so that a
// private event is not copied to one that would serve it to anyone.
func (up *upstream) selectWriteTargets(ctx context.Context, kind nostr.Kind) ([]*archive, error) {
	if len(up.preferred) == 1 {
		return up.preferred, nil
	}
	isPrivate := slices.ContainsFunc(up.preferred, func(a *archive) bool { return a.IsPrivateKind(kind) })
	var targets []*archive
	best := protectionNone
	for _, a := range up.preferred {
		level := up.getProtection(ctx, a, kind, isPrivate)
		if level > best {
			best, targets = level, nil
		}
		if level == best {
			targets = append(targets, a)
		}
	}
	if best == protectionUnknown {
		return nil, archiveclient.ErrUnavailable
	}
	return targets, nil
}

func (up *upstream) getProtection(ctx context.Context, a *archive, kind nostr.Kind, isPrivate bool) protection {
	profile := a.Profile()
	switch {
	case isPrivate && profile.Gated, slices.Contains(a.RestrictedKinds(), kind):
		return protectionProven
	case isPrivate && !a.wasConnected.Load() && !profile.Connected:
		return protectionUnknown
	case profile.Gated || !profile.UsesAuth || (!isPrivate && a.IsPublicKind(kind)):
		return protectionNone
	}
	ctx, cancel := context.WithTimeout(ctx, up.settings.ArchiveTimeout/2)
	defer cancel()
	if restricted, _ := a.ProbeRestriction(ctx, kind); restricted { // an error leaves it possible
		return protectionProven
	}
	if isPrivate && !a.IsPublicKind(kind) {
		return protectionPossible
	}
	return protectionNone
}
