package api

import (
	"net/http"

	"github.com/perch/perch/nostr"
)

func (a *API) serveQuery(c call) error {
	filters, err := a.parseFilters(c)
	if err != nil {
		return err
	}
	answer, err := c.session.Query(c.r.Context(), filters)
	if err != nil {
		return err
	}
	if !writeNotModified(c.w, c.r, answer) {
		var tail [80]byte
		a.writeList(c.w, `{"events":[`, answer.Events, getEventJSON, appendEnd(tail[:0], answer.End))
	}
	return nil
}

func (a *API) serveEvent(c call) error {
	id, err := nostr.ParseID(c.r.PathValue("id"))
	if err != nil {
		return c.reject(newInvalid(http.StatusBadRequest, "id", err.Error()))
	}
	answer, err := c.session.Query(c.r.Context(), []nostr.Filter{nostr.ByIDs(id)})
	if err != nil {
		return err
	}
	if len(answer.Events) == 0 {
		setCacheStatus(c.w, answer.Cache)
		if !answer.Complete() {
			return nostr.Refuse(nostr.PrefixError, "the event is not cached, and an archive that may hold it did not answer")
		}
		return newNotFound("id", "no such event")
	}
	if !writeNotModified(c.w, c.r, answer) {
		a.writeList(c.w, "", answer.Events[:1], getEventJSON, nil)
	}
	return nil
}

func (a *API) publish(c call) error {
	e, err := nostr.ParseEvent(c.body)
	if err != nil {
		return c.reject(newMalformedEvent(err))
	}
	done := make(chan nostr.Verdict, 1)
	c.session.Publish(e, func(v nostr.Verdict) { done <- v })
	select {
	case v := <-done:
		return writeVerdict(c.w, e.ID, v)
	case <-c.r.Context().Done():
		return c.r.Context().Err()
	}
}

// writeVerdict writes an acceptance, or returns the problem for a refusal.
func writeVerdict(w http.ResponseWriter, id nostr.ID, v nostr.Verdict) error {
	if !v.Accepted {
		p := asProblem(nostr.ParseRefusal(v.Message))
		p.ID, p.Accepted, p.Message = &id, new(false), v.Message
		return p
	}
	writeBody(w, http.StatusOK, jsonType, cacheNever, marshal(verdict{ID: id, Accepted: true, Message: v.Message}))
	return nil
}
