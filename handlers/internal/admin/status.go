package admin

import (
	"net/http"
	"time"

	"github.com/perch/perch/archiveclient"
)

type archive struct {
	Name   string `json:"name"`
	FeedUp bool   `json:"feed_up"`
	archiveclient.Profile
}

func (s *server) serveStatus(w http.ResponseWriter, _ *http.Request) {
	families, err := s.Gatherer.Gather()
	if err != nil {
		writeError(w, http.StatusInternalServerError, "gathering metrics: "+err.Error())
		return
	}
	node := s.Node.Status()
	var archives []archive
	for _, a := range node.Archives {
		archives = append(archives, archive{Name: a.Name, FeedUp: a.FeedUp, Profile: a.Profile})
	}
	status := object{
		"role": node.Role, "public_url": node.PublicURL, "version": node.Version,
		"started": node.Started, "uptime_seconds": time.Since(node.Started).Seconds(),
		"actions": s.actions, "finder": s.Candidates != nil, "archives": archives,
		"connections": node.Connections, "traffic": summarizeTraffic(families),
		"store": object{
			"events": node.Store.Events, "bytes": node.Store.Bytes, "budget_bytes": node.Store.Budget,
			"file_bytes": node.Store.FileBytes, "evictions": node.Store.Evictions, "cover_keys": node.CoverKeys,
		},
		"members": nil, // null without a cluster, and empty on a node that is alone in one
	}
	if err := s.Node.Ready(); err != nil {
		status["not_ready"] = err.Error()
	}
	if s.Members != nil {
		status["members"] = s.Members()
	}
	writeJSON(w, http.StatusOK, status)
}
