package archiveclient

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/perch/perch/nostr"
)

const (
	maxInfoBytes = 1 << 20
	maxErrorText = 300
)

var emptyInfo nostr.RelayInfo

// Profile is what is known of an archive at one moment.
type Profile struct {
	// Info is its latest NIP-11 document, or nil if it never gave one. It must not be changed.
	Info *nostr.RelayInfo `json:"info,omitempty"`
	// Connected says that reads can be sent.
	Connected bool `json:"connected"`
	// Feed says that the feed is open. FeedListener is notified in order, and so slightly later.
	Feed bool `json:"feed"`
	// NoFeed says that it gives no feed, or one that is unproven, as against one that is being reopened.
	NoFeed bool `json:"no_feed"`
	// Resumable says that it offers perch's FEED.
	Resumable bool `json:"resumable"`
	// Sync says that it lists NIP-77.
	Sync bool `json:"sync"`
	// UsesAuth says that it has ever listed NIP-42, sent a challenge or demanded AUTH.
	UsesAuth bool `json:"uses_auth"`
	// Gated says that it refuses an anonymous fetch of its newest events, whether or not Config.Key gets in.
	Gated bool `json:"gated"`
	// Groups says that it lists NIP-29, and so hides events by group. No feed is opened.
	Groups bool `json:"groups"`
	// The limits on requests: stated or default, and lower where a lower one was observed.
	MaxLimit         int `json:"max_limit"`
	MaxMessage       int `json:"max_message"`
	MaxSubscriptions int `json:"max_subscriptions"`
	// LastError says why the connection or the feed is down, and is empty when neither is.
	LastError string        `json:"last_error,omitempty"`
	Latency   time.Duration `json:"latency_ns"`
}

// Lists reports whether its NIP-11 document lists that NIP.
func (p Profile) Lists(nip int) bool { return p.Info != nil && p.Info.SupportedNIPs.Has(nip) }

// Profile returns what is known of the archive. It takes no lock.
func (a *Archive) Profile() Profile {
	p := *a.profile.Load()
	l := a.getLimits(&a.observed)
	p.MaxLimit, p.MaxMessage, p.MaxSubscriptions = l.page, l.message, l.subscriptions
	reads := a.reads.Load()
	p.Connected, p.LastError = reads.conn != nil, cmp.Or(reads.errorText, p.LastError)
	return p
}

// updateProfile replaces the profile with a changed copy. change may run more than once.
func (a *Archive) updateProfile(change func(*Profile)) {
	for {
		old := a.profile.Load()
		next := *old
		change(&next)
		if a.profile.CompareAndSwap(old, &next) {
			return
		}
	}
}

func (a *Archive) recordUsesAuth() {
	if !a.profile.Load().UsesAuth {
		a.updateProfile(func(p *Profile) { p.UsesAuth = true })
	}
}

func (a *Archive) checkNotSelf() error {
	if id := a.getInfo().Perch.Node; id != "" && id == a.cfg.NodeID {
		return fmt.Errorf("%w: %w", ErrUnavailable, ErrSelf)
	}
	return nil
}

// getInfo returns the latest NIP-11 document, or an empty one.
func (a *Archive) getInfo() *nostr.RelayInfo { return cmp.Or(a.profile.Load().Info, &emptyInfo) }

// errorText bounds an error, which may quote the archive at any length.
func errorText(err error) string {
	text := err.Error()
	return strings.ToValidUTF8(text[:min(len(text), maxErrorText)], "")
}

// refreshInfo reads NIP-11, which is optional. A failure keeps the previous document.
func (a *Archive) refreshInfo(ctx context.Context) {
	info, err := a.fetchInfo(ctx)
	if err != nil {
		a.log.Debug("no NIP-11 document from the archive", "error", err)
		return
	}
	a.updateProfile(func(p *Profile) {
		p.Info, p.Resumable = info, info.Perch.Feed
		p.Sync, p.Groups = info.SupportedNIPs.Has(77), info.SupportedNIPs.Has(29)
		p.UsesAuth = p.UsesAuth || info.SupportedNIPs.Has(42) || info.Limitation.AuthRequired
	})
}

func (a *Archive) fetchInfo(ctx context.Context) (*nostr.RelayInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, a.cfg.getStepTimeout())
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, a.cfg.URL, nil)
	if err != nil {
		return nil, stripURL(err)
	}
	request.URL.Scheme = strings.Replace(request.URL.Scheme, "ws", "http", 1)
	request.Header.Set("Accept", "application/nostr+json")
	request.Close = true // the next is an hour away
	response, err := a.cfg.HTTPClient.Do(request)
	if err != nil {
		return nil, stripURL(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("status %d", response.StatusCode)
	}
	var info *nostr.RelayInfo
	err = json.NewDecoder(io.LimitReader(response.Body, maxInfoBytes)).Decode(&info)
	if err != nil || info == nil {
		return nil, errors.Join(errors.New("not a JSON object"), err)
	}
	return info, nil
}
