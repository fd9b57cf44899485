package api

import (
	"context"
	"net/http"
	"time"
)

// finalWriteTimeout is how long the end of a response may take to write.
const finalWriteTimeout = time.Second

// A clientConn writes a response that goes out incrementally, until ctx ends.
type clientConn struct {
	ctx context.Context
	w   http.ResponseWriter
}

// interruptOnEnd makes a write to a stalled client return soon after the
// connection's context ends. The handler must call finish before it returns.
func (c clientConn) interruptOnEnd(cancel context.CancelFunc) (finish func()) {
	shortenDeadline := func() { setWriteDeadline(c.w, time.Now().Add(finalWriteTimeout)) }
	interrupted := make(chan struct{})
	context.AfterFunc(c.ctx, func() {
		defer close(interrupted)
		shortenDeadline()
	})
	return func() {
		cancel()
		<-interrupted
		shortenDeadline() // again: a write that was in progress has lifted the deadline
	}
}

func (c clientConn) write(data []byte) error {
	setWriteDeadline(c.w, time.Now().Add(writeTimeout))
	// Checked after the deadline is set: if ctx ends any later, the
	// interruption's deadline is set later too, and wins.
	if err := c.ctx.Err(); err != nil {
		return err
	}
	if _, err := c.w.Write(data); err != nil {
		return err
	}
	if err := http.NewResponseController(c.w).Flush(); err != nil {
		return err
	}
	// On HTTP/2 a deadline ends the response even if nothing is being written.
	setWriteDeadline(c.w, time.Time{})
	return nil
}
