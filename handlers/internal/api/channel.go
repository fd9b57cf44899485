package api

import (
	"cmp"
	"net/http"
	"strconv"

	"github.com/perch/perch/nostr"
)

func (a *API) serveChannel(c call) error {
	if a.forwardResumption(c.w, c.r) {
		return nil
	}
	return a.serveSSE(c, target{isChannel: true})
}

// serveChannelQuery answers from the cache, and leaves the rest to a subscription.
// Whatever arrives between the two is in the subscription's stored answer.
func (a *API) serveChannelQuery(c call) error {
	full, err := strconv.ParseBool(cmp.Or(c.r.URL.Query().Get("full"), "0"))
	if err != nil {
		return c.reject(newInvalid(http.StatusBadRequest, "full", "must be 1 or 0"))
	}
	filters, err := a.parseFilters(c)
	if err != nil {
		return err
	}
	answer, err := c.session.Peek(filters)
	if err != nil {
		return err
	}
	id, err := c.channel.subscribe(filters, answer.Events)
	if err != nil {
		return err
	}

	setCacheStatus(c.w, answer.Cache)
	c.w.Header().Set("Cache-Control", cacheNever)
	member, item := "ids", (*nostr.Event).QuotedID
	if full {
		member, item = "events", getEventJSON
	}
	a.writeList(c.w, `{"filter_id":"`+id+`","`+member+`":[`, answer.Events, item, appendEnd(nil, answer.End))
	return nil
}

func (a *API) endFilter(c call) error {
	if !c.channel.unsubscribe(c.r.PathValue("filter_id")) {
		return c.reject(newNotFound("filter_id", "no such filter is open on this channel"))
	}
	writeNoContent(c.w)
	return nil
}

func (a *API) serveChannelAuth(c call) error {
	e, err := nostr.ParseEvent(c.body)
	if err != nil {
		return c.reject(newMalformedEvent(err))
	}
	return toUnauthorized(writeVerdict(c.w, e.ID, c.session.Authenticate(c.r.Context(), e)), "body")
}
