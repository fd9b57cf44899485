package wait

import (
	"io"
	"time"
)

// IdleReader runs Timer only while Read blocks, so that time spent processing
// the data does not count towards the idle Timeout of a connection.
type IdleReader struct {
	io.ReadCloser
	Timer   *time.Timer
	Timeout time.Duration
}

func (r IdleReader) Read(p []byte) (int, error) {
	r.Timer.Reset(r.Timeout)
	defer r.Timer.Stop()
	return r.ReadCloser.Read(p)
}
