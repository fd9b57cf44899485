package archiveclient

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/perch/perch/nostr"
)

const (
	rateLimitPause = 250 * time.Millisecond
	// subscriptionLimitPause lets the other refusals about one burst arrive before anything is sent again.
	subscriptionLimitPause = 100 * time.Millisecond
)

// retryableLimitError is a refusal that revealed a lower limit, under which the request may succeed.
type retryableLimitError struct{ nostr.Refusal }

func (o retryableLimitError) Unwrap() error { return o.Refusal }

func refusedAs(err error, prefix nostr.Prefix) bool {
	refusal, ok := errors.AsType[nostr.Refusal](err)
	return ok && refusal.Prefix == prefix
}

// discountEcho returns refusal as invalid: if its prefix may be an echo of the call's filter.
func (k *call) discountEcho(refusal nostr.Refusal) nostr.Refusal {
	if refusal.Prefix != nostr.PrefixError && strings.Contains(k.echoText, string(refusal.Prefix)) {
		refusal.Prefix = nostr.PrefixInvalid
	}
	return refusal
}

// handleClosed ends a call that the archive closed, and learns what it can from the reason.
func (c *Conn) handleClosed(k *call, refusal nostr.Refusal) {
	refusal = k.discountEcho(refusal)
	var cause error = refusal
	switch text := normalizeErrorText(refusal.Detail); {
	case refusal.Prefix == nostr.PrefixAuthRequired:
		c.archive.recordUsesAuth()
	case k.echoText == "" && text.reportsSubscriptionLimit() && k.depthWithCounts > 1 && k.verb != nostr.VerbNegOpen:
		c.observed.subscriptions.lowerTo(k.depthWithCounts - 1)
		cause = retryableLimitError{nostr.Refusal{Prefix: nostr.PrefixRateLimited, Detail: refusal.Detail}}
	case refusal.Prefix == nostr.PrefixRateLimited:
		c.slots.pause(rateLimitPause)
	case k.echoText == "" && text.reportsMessageLimit():
		if k.size.Load() > minMessageLimit {
			c.lowerMessageLimit(k)
			cause = fmt.Errorf("%w: %w", ErrTooLarge, refusal)
		}
	}
	c.deliver(k, func() { c.failCall(k, cause, false) })
}

// isPageLimitRefusal reports whether err is worded as a refusal of a filter's limit.
func isPageLimitRefusal(err error) bool {
	refusal, ok := errors.AsType[nostr.Refusal](err)
	return ok && refusal.Prefix != nostr.PrefixRateLimited && normalizeErrorText(refusal.Detail).reportsPageLimit()
}

// learnPageLimit halves the page size and returns true if err is a refusal of limit. The
// wording may stem from a client's filter, so the archive must refuse a sentinel with that limit too.
func (c *Conn) learnPageLimit(ctx context.Context, limit int, err error) bool {
	if limit < 2 || !isPageLimitRefusal(err) {
		return false
	}
	if _, err := c.fetchAttributed(ctx, newSentinelFilter(limit)); !isPageLimitRefusal(err) {
		return false
	}
	c.observed.page.lowerTo(limit / 2)
	return true
}

// handleNotice acts on a NOTICE. It names no subscription, so unless its wording attributes
// it to particular calls, it invalidates every page and count that is open.
func (c *Conn) handleNotice(notice string) {
	text, refusal := normalizeErrorText(notice), parseNotice(notice)
	c.archive.log.Debug("notice from the archive", "link", c.link, "text", string(text))
	c.hadNotice.Store(true)
	c.mu.Lock()
	// On a dedicated connection, an echo of its text can affect only that client.
	trusted := c.link == linkDedicated || time.Now().After(c.echoDeadline)
	c.mu.Unlock()
	if c.attributeToSync(notice, refusal) || (trusted && c.attributeByWording(text, refusal)) {
		return
	}
	if trusted && text.reportsRateLimit() {
		refusal.Prefix = nostr.PrefixRateLimited
		c.slots.pause(rateLimitPause)
	}
	for _, k := range c.openCalls() {
		c.invalidate(k, fmt.Errorf("%w: %w", ErrQueryFailed, k.discountEcho(refusal)))
	}
}

// parseNotice is nostr.ParseRefusal for text that may begin with any word, such as a database driver's name.
func parseNotice(notice string) nostr.Refusal {
	switch refusal := nostr.ParseRefusal(notice); refusal.Prefix {
	case nostr.PrefixInvalid, nostr.PrefixBlocked, nostr.PrefixUnsupported, nostr.PrefixAuthRequired,
		nostr.PrefixRestricted, nostr.PrefixRateLimited, nostr.PrefixError:
		return refusal
	default:
		return nostr.Refusal{Prefix: nostr.PrefixError, Detail: notice}
	}
}

// attributeToSync handles strfry's refusal of a NIP-77 message, whose beginning no client can influence.
func (c *Conn) attributeToSync(notice string, refusal nostr.Refusal) bool {
	if !strings.HasPrefix(notice, "ERROR: negentropy error") {
		return false
	}
	refusal.Prefix = nostr.PrefixUnsupported
	if !c.abortUnanswered(refusal, func(k *call) bool { return k.verb == nostr.VerbNegOpen && k.echoText != "" }) {
		c.abortUnanswered(refusal, func(k *call) bool { return k.verb == nostr.VerbNegOpen })
	}
	return true
}

// attributeByWording ends the calls that the text is about, and reports whether there were any.
func (c *Conn) attributeByWording(text relayErrorText, refusal nostr.Refusal) bool {
	switch {
	case text.reportsSubscriptionLimit() && text.contains("neg"):
		return c.abortUnanswered(refusal, func(k *call) bool { return k.verb == nostr.VerbNegOpen })
	case text.reportsSubscriptionLimit():
		return c.handleSubscriptionLimit(refusal)
	case text.reportsMessageLimit():
		longest := c.findOversizedCall()
		if longest != nil {
			c.lowerMessageLimit(longest)
			c.abort(longest, fmt.Errorf("%w: %w", ErrTooLarge, refusal))
		}
		return longest != nil
	case text.reportsUnsupported() && text.namesVerb():
		refusal.Prefix = nostr.PrefixUnsupported
		return c.abortUnanswered(refusal, func(k *call) bool {
			return k.verb != nostr.VerbReq && (k.verb == nostr.VerbNegOpen || !text.contains("negentropy"))
		})
	case text.reportsUnsupported() || refusal.Prefix == nostr.PrefixInvalid:
		// A filter can cause this text too, so it is attributed to a verb only if no query is open.
		refusal.Prefix = nostr.PrefixUnsupported
		return !slices.ContainsFunc(c.openCalls(), func(k *call) bool { return k.isQuery }) &&
			c.abortUnanswered(refusal, func(k *call) bool { return k.verb != nostr.VerbReq })
	}
	return false
}

// invalidate applies an unattributed NOTICE to one call.
func (c *Conn) invalidate(k *call, err error) {
	s, isSubscription := k.receiver.(*Subscription)
	if k.isQuery && (!isSubscription || !k.isolated || IsPermanent(err)) {
		c.abort(k, err)
	} else if isSubscription {
		c.deliver(k, func() { s.noticeErr = err })
		if k.isolated { // there is no further retry, so the page collects what follows, if anything does
			time.AfterFunc(c.getResendDelay(), func() { c.abort(k, err) })
		}
	}
}

// abortUnanswered aborts the suspects that have had no reply, and reports whether there were any.
func (c *Conn) abortUnanswered(cause error, isCandidate func(*call) bool) (aborted bool) {
	for _, k := range c.openCalls() {
		if !k.answered.Load() && isCandidate(k) {
			c.abort(k, cause)
			aborted = true
		}
	}
	return aborted
}

// handleSubscriptionLimit handles "too many subscriptions", and reports whether no open query
// is left unexplained. Every fetch or count that was not alone is retried at a lower concurrency.
// Of the persistent subscriptions the newest is ended, since each such NOTICE stands for one that was dropped.
func (c *Conn) handleSubscriptionLimit(refusal nostr.Refusal) bool {
	refusal.Prefix = nostr.PrefixRateLimited
	c.slots.pause(subscriptionLimitPause + c.archive.profile.Load().Latency)
	var candidates []*call
	var newest *call
	depthWithCounts := 0
	for _, k := range c.openCalls() {
		if k.verb == nostr.VerbNegOpen {
			continue
		}
		if newest == nil || k.number > newest.number {
			newest = k
		}
		if k.depthWithCounts > 1 && !k.isPersistent {
			candidates, depthWithCounts = append(candidates, k), max(depthWithCounts, k.depthWithCounts)
		}
	}
	c.provenDepth.Store(0)
	if depthWithCounts > 1 {
		c.observed.subscriptions.lowerTo(depthWithCounts / 2)
	}
	for _, k := range candidates {
		c.abort(k, retryableLimitError{refusal})
	}
	if newest != nil && newest.isPersistent {
		c.abort(newest, refusal)
	}
	return len(candidates) > 0 || newest == nil || newest.isPersistent
}
