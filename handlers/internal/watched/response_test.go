package watched

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"github.com/perch/perch/edge"
	"github.com/perch/perch/test/fixture"
)

// deadlineRecorder records the latest write deadline.
type deadlineRecorder struct {
	*httptest.ResponseRecorder
	deadline time.Time
}

func (r *deadlineRecorder) SetWriteDeadline(deadline time.Time) error {
	r.deadline = deadline
	return nil
}

func TestOnlyAResponseThatRetainsStoredEventsHasABacklogBetweenWrites(t *testing.T) {
	for _, storedBytes := range []int{0, 1000} {
		r := &response{ResponseWriter: httptest.NewRecorder()}
		SetStoredBytes(r, storedBytes)
		fixture.Must(r.Write([]byte("text")))
		if backlog := r.Backlog(); backlog.Stored != storedBytes || backlog.Since.IsZero() != (storedBytes == 0) {
			t.Errorf("with %d stored bytes the backlog is %+v", storedBytes, backlog)
		}
	}
}

func TestAbandonExpiresTheDeadlineOnlyWhileTheResponseIsInProgress(t *testing.T) {
	node := fixture.Must(edge.Start(edge.Config{}))
	defer node.Close()
	recorder := &deadlineRecorder{ResponseRecorder: httptest.NewRecorder()}
	var finished *response
	Serve(node, recorder, func(w http.ResponseWriter) { finished = w.(*response) })
	if finished.Abandon(); !recorder.deadline.IsZero() {
		t.Error("Abandon set a deadline after the response had finished")
	}
	Serve(node, recorder, func(w http.ResponseWriter) {
		w.(*response).Abandon()
		err := http.NewResponseController(w).SetWriteDeadline(time.Now().Add(time.Hour))
		if !errors.Is(err, os.ErrDeadlineExceeded) || recorder.deadline.IsZero() || recorder.deadline.After(time.Now()) {
			t.Errorf("after Abandon the deadline is %v, and extending it returned %v", recorder.deadline, err)
		}
	})
}
