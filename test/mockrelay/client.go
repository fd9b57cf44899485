package mockrelay

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"

	"github.com/perch/perch/internal/negentropy"
	"github.com/perch/perch/internal/wait"
	"github.com/perch/perch/nostr"
)

// client is one connection. Its methods are called with the relay's lock held, unless they say otherwise.
type client struct {
	relay     *Relay
	life      context.Context
	out, late *line
	subs      map[string]*subscription
	syncs     map[string]*negentropy.Set
	challenge string
	keys      []nostr.PubKey

	disconnect      context.CancelFunc
	maxPendingBytes int
	pendingBytes    atomic.Int64
}

func (r *Relay) serveClient(w http.ResponseWriter, request *http.Request) {
	c := &client{relay: r, subs: map[string]*subscription{}, syncs: map[string]*negentropy.Set{}}
	ws, err := websocket.Accept(w, request, &websocket.AcceptOptions{
		InsecureSkipVerify: true, // any origin
		// As on a real socket, a pong does not overtake what was sent before it.
		OnPingReceived: func(ctx context.Context, _ []byte) bool {
			c.out.drain(ctx)
			return ctx.Err() == nil
		},
	})
	if err != nil {
		return
	}
	defer func() { _ = ws.CloseNow() }()
	ws.SetReadLimit(-1)
	life, end := context.WithCancel(context.Background())
	defer end()
	c.life, c.disconnect = life, end
	connectedAt := time.Now()
	c.out = startLine(life, &r.workers, func(message []byte) {
		_ = ws.Write(life, websocket.MessageText, message) // the reader sees a broken connection too
		c.pendingBytes.Add(-int64(len(message)))
	})
	c.late = startLine(life, &r.workers, c.send)
	r.locked(func() {
		r.clients[c], c.maxPendingBytes = true, r.options.MaxPendingBytes
		if r.options.Members != nil || r.options.ChallengeOnConnect {
			c.sendChallenge()
		}
	})
	defer r.locked(func() { delete(r.clients, c) })
	for open := true; open; {
		_, data, err := ws.Read(life)
		if err != nil {
			return
		}
		m, err := nostr.ParseClientMessage(data, nostr.Limits{})
		r.locked(func() {
			switch {
			case exceedsLimit(len(data), r.options.MaxFrame):
				open = false
			case time.Since(connectedAt) < r.options.LoseEarlyMessages:
				r.counters.LostMessages++
			case !r.admitMessage(m.Verb):
				c.refuseRateLimited(m)
			default:
				c.handle(m, err)
			}
		})
	}
}

// send needs no lock.
func (c *client) send(message []byte) {
	if exceedsLimit(int(c.pendingBytes.Add(int64(len(message)))), c.maxPendingBytes) {
		c.disconnect()
		return
	}
	c.out.push(message, 0)
}

func (c *client) say(verb nostr.Verb, texts ...string) {
	c.send(nostr.AppendMessage(nil, verb, texts...))
}

// reply sends a message after the reply delay.
func (c *client) reply(message []byte) {
	if delay := c.relay.options.ReplyDelay; delay > 0 {
		c.relay.workers.Go(func() {
			if wait.For(c.life, delay) {
				c.send(message)
			}
		})
		return
	}
	c.send(message)
}

func (c *client) replyToWrite(message []byte) {
	held := c.relay.options.HoldVerdicts
	if held == nil {
		c.reply(message)
		return
	}
	c.relay.workers.Go(func() {
		select {
		case <-held:
			c.send(message)
		case <-c.life.Done():
		}
	})
}

func (c *client) handle(m nostr.ClientMessage, malformed error) {
	options, counters := &c.relay.options, &c.relay.counters
	switch reason := options.validateRequest(m, malformed); {
	case reason != "":
		delete(c.subs, m.Sub)
		c.say(nostr.VerbClosed, m.Sub, reason)
	case malformed != nil:
		c.say(nostr.VerbNotice, "ERROR: bad msg: "+malformed.Error())
	case m.Verb == nostr.VerbEvent:
		counters.Writes++
		if verdict := c.write(m.Event); !verdict.Accepted || !options.NoOKForEphemeral || !m.Event.Kind.Ephemeral() {
			c.replyToWrite(nostr.AppendOK(nil, m.Event.ID, verdict))
		}
	case m.Verb == nostr.VerbAuth:
		counters.Auths++
		c.send(nostr.AppendOK(nil, m.Event.ID, c.authenticate(m.Event)))
	case m.Verb == nostr.VerbReq || (m.Verb == nostr.VerbFeed && options.Resumable):
		c.subscribe(m)
	case m.Verb == nostr.VerbClose:
		delete(c.subs, m.Sub)
	case m.Verb == nostr.VerbCount && !options.NoCount:
		counters.Counts++
		c.count(m)
	case m.Verb == nostr.VerbNegOpen && options.Sync:
		counters.Syncs++
		c.openSync(m)
	case m.Verb == nostr.VerbNegMsg && options.Sync:
		c.continueSync(m)
	case m.Verb == nostr.VerbNegClose:
		delete(c.syncs, m.Sub)
	default:
		c.say(nostr.VerbNotice, cmp.Or(options.Wording.UnknownVerb, "ERROR: bad msg: unknown cmd"))
	}
}

func (c *client) write(e *nostr.Event) nostr.Verdict {
	reason := c.membership()
	switch {
	case !e.Verify():
		reason = "invalid: bad signature"
	case reason != "":
	case e.Protected() && !slices.Contains(c.keys, e.PubKey):
		c.sendChallenge()
		reason = "auth-required: only its author may publish this event"
	default:
		reason = c.relay.options.RefuseWrites
	}
	if reason != "" {
		return nostr.Verdict{Message: reason}
	}
	return c.relay.accept(e)
}

func (c *client) count(m nostr.ClientMessage) {
	if reason := c.checkCountAccess(m.Filters); reason != "" {
		c.say(nostr.VerbClosed, m.Sub, reason)
		return
	}
	r := c.relay
	request, options := Request{Sub: m.Sub, Filters: m.Filters, Count: true, Keys: c.keys, client: c}, r.options
	sendCount := func(plan queryPlan) {
		distinct := map[nostr.ID]bool{}
		for _, f := range plan.filters {
			events := c.selectCountable(r.store.queryIndex(&f, &r.options))
			if r.options.CountAppliesLimit {
				events, _ = first(events, f.Limit)
			}
			for _, e := range events {
				distinct[e.ID] = true
			}
		}
		c.reportFailures(plan)
		c.reply(nostr.AppendCount(nil, m.Sub, int64(len(distinct)), false))
	}
	if options.FailQuery == nil {
		sendCount(options.planQuery(request))
		return
	}
	r.workers.Go(func() { // FailQuery may call the relay, so it runs without the lock
		plan := options.planQuery(request)
		r.locked(func() { sendCount(plan) })
	})
}

// selectCountable returns the events that COUNT and NIP-77 report to the client.
func (c *client) selectCountable(events []*nostr.Event) []*nostr.Event {
	if c.relay.options.CountsHidden {
		return slices.DeleteFunc(events, c.relay.store.isSoftDeleted)
	}
	return c.relay.visible(events, c.keys)
}

func (c *client) openSync(m nostr.ClientMessage) {
	if reason := c.readRefusal(m.Filters); reason != "" {
		c.say(nostr.VerbNegErr, m.Sub, reason)
		return
	}
	f := &m.Filters[0]
	events, _ := first(c.relay.store.queryIndex(f, &c.relay.options), f.Limit)
	events = c.selectCountable(events)
	items := make([]negentropy.Item, len(events))
	for i, e := range events {
		items[i] = negentropy.Item{CreatedAt: e.CreatedAt, ID: e.ID}
	}
	c.syncs[m.Sub] = negentropy.NewSet(items)
	c.continueSync(m)
}

func (c *client) continueSync(m nostr.ClientMessage) {
	const frameLimit = 60_000
	set := c.syncs[m.Sub]
	if set == nil {
		c.say(nostr.VerbNegErr, m.Sub, "closed: no such session")
	} else if reply, err := set.Respond(m.Payload, frameLimit); err != nil {
		delete(c.syncs, m.Sub)
		c.say(nostr.VerbNegErr, m.Sub, "invalid: "+err.Error())
	} else {
		c.reply(nostr.AppendNegMsg(nil, m.Sub, reply))
	}
}
