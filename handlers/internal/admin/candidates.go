package admin

import (
	"fmt"
	"math"
	"net/http"
	"strconv"

	"github.com/perch/perch/finder"
)

func (s *server) serveCandidates(w http.ResponseWriter, r *http.Request) {
	limit := math.MaxInt
	if text := r.URL.Query().Get("limit"); text != "" {
		var err error
		if limit, err = strconv.Atoi(text); err != nil || limit < 0 {
			writeError(w, http.StatusBadRequest, fmt.Sprintf("limit: %.20q is not a count", text))
			return
		}
	}
	var all []finder.Candidate
	if s.Candidates != nil {
		all = s.Candidates()
	}
	w.Header().Set("X-Total-Count", strconv.Itoa(len(all)))
	writeJSON(w, http.StatusOK, all[:min(len(all), limit)])
}
