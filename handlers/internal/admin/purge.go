package admin

import (
	"encoding/json/v2"
	"fmt"
	"net/http"
	"strings"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/nostr"
)

func (s *server) purgeCache(r *http.Request, body []byte) (object, error) {
	purge, err := parsePurge(body)
	if err != nil {
		return nil, err
	}
	purged, err := s.Node.Purge(purge)
	if err != nil {
		return nil, err
	}
	s.Log.Info("purged the cache", "ids", len(purge.IDs), "authors", len(purge.Authors),
		"everything", purge.Everything, "events", purged, "from", r.RemoteAddr)
	return object{"purged": purged}, nil
}

// parsePurge reads ids and keys as people write them. It never quotes one,
// because a secret key may have been pasted by mistake.
func parsePurge(body []byte) (edge.Purge, error) {
	var request struct {
		IDs        []string `json:"ids"`
		Authors    []string `json:"authors"`
		Everything bool     `json:"everything"`
	}
	if err := json.Unmarshal(body, &request, json.RejectUnknownMembers(true), json.MatchCaseInsensitiveNames(true)); err != nil {
		return edge.Purge{}, fmt.Errorf(`expected {"ids":[…]}, {"authors":[…]} or {"everything":true}: %w`, err)
	}
	purge := edge.Purge{Everything: request.Everything}
	for i, text := range request.IDs {
		id, err := nostr.ParseID(strings.ToLower(strings.TrimSpace(text)))
		if err != nil {
			return edge.Purge{}, fmt.Errorf("id %d: expected 64 hex digits", i+1)
		}
		purge.IDs = append(purge.IDs, id)
	}
	for i, text := range request.Authors {
		author, err := nostr.ReadPubKey(text)
		if err != nil {
			return edge.Purge{}, fmt.Errorf("author %d: %w", i+1, err)
		}
		purge.Authors = append(purge.Authors, author)
	}
	return purge, nil
}
