package readthrough

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/internal/authproxy"
	"github.com/perch/perch/nostr"
)

// listenerKey names one filter of a subscription at one archive.
type listenerKey struct {
	filterIndex int
	archive     *archive
	kindCount   int // distinguishes the whole filter from its private kinds
}

// listenRequest is the part of one of a subscription's filters whose live events no feed carries.
type listenRequest struct {
	filterIndex int
	filter      nostr.Filter
}

// listener passes live events from a dedicated connection to a subscription.
type listener struct {
	tracker *tracker
	proxies *authproxy.Pool
	opened  chan error // takes the archive's EOSE, or its refusal
	isLive  atomic.Bool
}

// listenTogether opens the listeners that the routes need, with one REQ for
// many filters. If that fails, each filter tries again for itself.
func (r *resolution) listenTogether(ctx context.Context, routes []route) {
	if r.tracker == nil || len(routes) < 2 {
		return
	}
	requests := map[*archive][]listenRequest{}
	for i, route := range routes {
		for _, a := range route.listArchivesToListenAt(r.upstream, &r.filters[i]) {
			requests[a] = append(requests[a], listenRequest{i, r.filters[i]})
		}
		if route.archive != nil && route.dedicated.IDs == nil {
			requests[route.archive] = append(requests[route.archive], listenRequest{i, route.dedicated})
		}
	}
	for a := range requests {
		_ = r.listen(ctx, a, requests[a]...)
	}
}

// listen opens listeners for the requests that have none, in as few REQs as possible. After an error, none of them is open.
func (r *resolution) listen(ctx context.Context, a *archive, requests ...listenRequest) error {
	t := r.tracker
	var filters []nostr.Filter
	var keys []listenerKey
	for _, request := range requests {
		key := listenerKey{request.filterIndex, a, len(request.filter.Kinds)}
		if t != nil && !t.isListening(key) && request.filter.Extra == "" && !request.filter.Impossible() {
			filters, keys = append(filters, request.filter), append(keys, key)
		}
	}
	if len(filters) == 0 {
		return nil
	}
	t.sub.ExpectDedicated()
	handles, err := r.openListeners(ctx, a, filters)
	for _, handle := range handles {
		if err != nil {
			handle.Close()
		} else {
			context.AfterFunc(t.sub.Context(), handle.Close)
		}
	}
	if err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.listening == nil {
		t.listening = map[listenerKey]bool{}
	}
	for _, key := range keys {
		t.listening[key] = true
	}
	return nil
}

// openListeners returns once the archive has accepted them all. After an error it still returns those to close.
func (r *resolution) openListeners(ctx context.Context, a *archive, filters []nostr.Filter) (handles []*archiveclient.Subscription, err error) {
	conn, err := r.client.connectDedicated(ctx, r.upstream, a)
	if err != nil {
		return nil, err
	}
	requests := a.LiveRequests(filters)
	opened := make(chan error, len(requests))
	for _, request := range requests {
		handle, err := conn.Subscribe(ctx, request, &listener{tracker: r.tracker, proxies: r.upstream.proxies, opened: opened})
		if err != nil {
			return handles, err
		}
		handles = append(handles, handle)
	}
	for i := 0; i < len(requests) && err == nil; i++ {
		select {
		case err = <-opened:
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return handles, err
}

func (t *tracker) isListening(key listenerKey) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.listening[key]
}

// inspectLiveSources reports whether any live events of filter i come from a
// shared feed, and whether the filter needs a listener that is not open.
func (t *tracker) inspectLiveSources(up *upstream, i int) (usesFeed, lacksListener bool) {
	f := &t.sub.Filters[i]
	route := t.client.selectRoute(up, f)
	for _, a := range up.preferred {
		if route.shared&a.asSet() != 0 && !t.isListening(listenerKey{i, a, len(f.Kinds)}) {
			usesFeed, lacksListener = true, lacksListener || a.needsListener(f)
		}
	}
	return usesFeed, lacksListener || (route.archive != nil && !t.isListening(listenerKey{i, route.archive, len(route.dedicated.Kinds)}))
}

func (l *listener) Event(e *nostr.Event) {
	// Some relays take a limit of 0 for none, and send stored events first.
	matches := func(f nostr.Filter) bool { return f.Extra == "" && archiveclient.Matches(&f, e) }
	if sub := l.tracker.sub; l.isLive.Load() && e.Kind != nostr.KindAuth && slices.ContainsFunc(sub.Filters, matches) {
		if e = l.proxies.Verify(e); e != nil {
			sub.Push(e)
		}
	}
}

// EventSkipped starts a catch-up, which closes the subscription if it cannot fetch the event either.
func (l *listener) EventSkipped() {
	if l.tracker.recordGap(); l.tracker.requestCatchUp() {
		l.tracker.startCatchUp(func() {})
	}
}

func (l *listener) EOSE(nostr.Hints) {
	if !l.isLive.Swap(true) {
		l.opened <- nil
	}
}

func (l *listener) Closed(err error) {
	if !l.isLive.Swap(true) {
		l.opened <- err
	} else if refusal, ok := errors.AsType[nostr.Refusal](err); ok {
		l.tracker.sub.CloseWith(refusal)
	}
}
