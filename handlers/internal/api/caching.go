package api

import (
	"net/http"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/perch/perch/edge"
)

const (
	// cacheShared lets a CDN absorb a burst of requests, yet show a deletion within seconds.
	// Browsers revalidate every time.
	cacheShared = "public, max-age=0, s-maxage=10, must-revalidate"
	// cachePrivate is for whatever depends on who asked.
	cachePrivate = "private, no-store"
	cacheNever   = "no-store"
)

// cacheStatuses say where an answer came from, as RFC 9211 writes it.
var cacheStatuses = [...]string{
	edge.Hit: "perch; hit", edge.Miss: "perch; fwd=miss", edge.Bypass: "perch; fwd=bypass", edge.Stale: "perch; fwd=stale",
}

func setCacheStatus(w http.ResponseWriter, status edge.CacheStatus) {
	w.Header()["Cache-Status"] = []string{cacheStatuses[status]}
}

// writeNotModified sets an answer's caching headers. If the client has that answer
// already, it sends 304 and returns true.
func writeNotModified(w http.ResponseWriter, r *http.Request, answer edge.Answer) bool {
	header := w.Header()
	setCacheStatus(w, answer.Cache)
	if r.Method == http.MethodPost {
		header["Cache-Control"] = []string{cacheNever}
		return false
	}
	control := cacheShared
	if answer.Private || r.Header.Get("Authorization") != "" {
		control = cachePrivate
	} else if !answer.Complete() {
		control = cacheNever
	}
	tag := computeETag(answer)
	header["Cache-Control"] = []string{control}
	header["Vary"] = append(header["Vary"], "Authorization")
	// Weak, because the same tag serves every content coding.
	header["Etag"] = []string{"W/" + tag}
	for _, cached := range r.Header["If-None-Match"] {
		if cached == "*" || strings.Contains(cached, tag) {
			w.WriteHeader(http.StatusNotModified)
			return true
		}
	}
	return false
}

// computeETag hashes the ids, which stand for the events, and the hints. It is
// the same on every node.
func computeETag(answer edge.Answer) string {
	var digest xxhash.Digest
	digest.ResetWithSeed(uint64(answer.Hints))
	for _, e := range answer.Events {
		_, _ = digest.Write(e.ID[:])
	}
	return `"` + strconv.FormatUint(digest.Sum64(), 36) + `"`
}
