package admin

import (
	"net/http"
	"net/netip"
	"time"

	"github.com/perch/perch/nostr"
)

// maxEventCount keeps a wide filter's answer small enough for a page.
const maxEventCount = 50

// explainFilter returns the node's prediction for a filter, and the result of running it anonymously.
func (s *server) explainFilter(r *http.Request, body []byte) (object, error) {
	filter, err := nostr.ParseFilter(body, s.Node.Limits().Parsing())
	if err != nil {
		return nil, err
	}
	// The explanation comes first, because running a miss turns it into a hit.
	explanation := s.Node.Explain(&filter)
	answer, err := s.queryAnonymously(r, filter)
	if err != nil {
		return object{"explanation": explanation, "refusal": err.Error()}, nil //nolint:nilerr // the refusal is part of the explanation
	}
	return object{"explanation": explanation, "answer": answer}, nil
}

func (s *server) queryAnonymously(r *http.Request, filter nostr.Filter) (object, error) {
	from, _ := netip.ParseAddrPort(r.RemoteAddr) // clients without an address share the zero one
	session, err := s.Node.Open(from.Addr().Unmap(), nil)
	if err != nil {
		return nil, err
	}
	defer session.Close()
	start := time.Now()
	result, err := session.Query(r.Context(), []nostr.Filter{filter})
	if err != nil {
		return nil, err
	}
	return object{
		"cache": result.Cache.String(), "complete": result.Complete(), "seconds": time.Since(start).Seconds(),
		"count": len(result.Events), "events": result.Events[:min(len(result.Events), maxEventCount)],
	}, nil
}
