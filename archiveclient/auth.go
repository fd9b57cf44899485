package archiveclient

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// authResultTTL is how long the outcome of an AUTH is reused for the requests that were refused around it.
const authResultTTL = 2 * time.Second

// authState is the state of a connection's authentication under Config.Key.
type authState struct {
	challenge  string
	challenged wait.Signal // raised for each challenge
	attempt    *authAttempt
}

type authAttempt struct {
	done    chan struct{}
	expires time.Time // zero while it is under way; guarded by the connection's mu
	err     error
}

func (c *Conn) handleChallenge(challenge string) {
	c.archive.recordUsesAuth()
	c.mu.Lock()
	if c.auth.challenge != "" && challenge != c.auth.challenge {
		c.auth.attempt = nil
	}
	c.auth.challenge = challenge
	c.mu.Unlock()
	c.auth.challenged.Raise()
	if c.onChallenge != nil {
		c.onChallenge(challenge)
	}
}

// withKey makes a request, and once more after authenticating if the archive demands it.
func (c *Conn) withKey(ctx context.Context, request func() error) error {
	err := request()
	keyed := c.archive.cfg.Key != nil && (c.link == linkRead || c.link == linkFeed)
	if !keyed || !c.needsAuth(err) {
		return err
	}
	attempt := c.beginAuth()
	select {
	case <-attempt.done:
	case <-c.lifetime.Done():
		return c.Err()
	case <-ctx.Done():
		return c.reportContextError(ctx)
	}
	if attempt.err != nil {
		return fmt.Errorf("%w (%s)", err, attempt.err.Error())
	}
	return request()
}

// needsAuth reports whether authenticating may change err. Some relays
// challenge an anonymous connection, and then refuse it with restricted:.
func (c *Conn) needsAuth(err error) bool {
	if !refusedAs(err, nostr.PrefixRestricted) {
		return refusedAs(err, nostr.PrefixAuthRequired)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.auth.challenge != "" && (c.auth.attempt == nil || c.auth.attempt.isCurrent())
}

// isCurrent is called with the connection's mu held.
func (l *authAttempt) isCurrent() bool { return l.expires.IsZero() || time.Now().Before(l.expires) }

// beginAuth shares one AUTH among all the requests that need it, even if one of them is cancelled.
func (c *Conn) beginAuth() *authAttempt {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := c.auth.attempt; last != nil && last.isCurrent() {
		return last
	}
	attempt := &authAttempt{done: make(chan struct{})}
	c.auth.attempt = attempt
	hasChallenge := c.auth.challenge != ""
	c.workers.Go(func() {
		attempt.err = c.sendAuth(hasChallenge)
		c.mu.Lock()
		defer c.mu.Unlock()
		attempt.expires = time.Now().Add(authResultTTL)
		close(attempt.done)
	})
	return attempt
}

func (c *Conn) sendAuth(hasChallenge bool) error {
	cfg := &c.archive.cfg
	ctx, cancel := context.WithTimeout(c.lifetime, cfg.getStepTimeout())
	defer cancel()
	if !hasChallenge && !c.auth.challenged.Await(ctx) {
		return errors.New("the archive sent no challenge")
	}
	c.mu.Lock()
	challenge := c.auth.challenge
	c.mu.Unlock()
	answer, err := cfg.Key.Sign(nostr.AuthDraft(cfg.AuthURL, challenge, time.Now().Unix()))
	if err != nil {
		return err
	}
	verdict, err := c.Authenticate(ctx, answer)
	if err == nil && !verdict.Accepted {
		return fmt.Errorf("the archive refused the key: %s", verdict.Message)
	}
	return err
}
