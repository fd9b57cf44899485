package archiveclient

import (
	"context"

	"github.com/coder/websocket"

	"github.com/perch/perch/internal/budget"
)

// maxOutboxBytes bounds the messages waiting to be written to one connection. Each
// sender that found capacity may exceed it by its one message.
const maxOutboxBytes = 4 << 20

// outbox queues messages for the writer, which runs only while there are some.
type outbox struct {
	budget  budget.Budget
	queue   budget.Queue[[]byte]
	writing bool
}

// lockWithCapacity returns holding mu, with the connection open and the outbox
// below its limit, or else with an error and without mu.
func (c *Conn) lockWithCapacity(ctx context.Context) error {
	for ; ctx.Err() == nil; waitForCapacity(ctx, &c.outbox.budget) {
		c.mu.Lock()
		err := c.Err()
		if err == nil && c.outbox.queue.Bytes() < maxOutboxBytes {
			return nil
		}
		if c.mu.Unlock(); err != nil {
			return err
		}
	}
	return c.reportContextError(ctx)
}

// enqueue queues a message, unless the connection has ended. The caller holds mu.
func (c *Conn) enqueue(message []byte) {
	if c.lifetime.Err() != nil {
		return
	}
	if c.outbox.queue.ForcePush(message); !c.outbox.writing {
		c.outbox.writing = true
		c.workers.Go(c.flush)
	}
}

func (c *Conn) flush() {
	for {
		c.mu.Lock()
		messages := c.outbox.queue.TakeAll()
		c.outbox.writing = len(messages) > 0
		c.mu.Unlock()
		if len(messages) == 0 {
			return
		}
		if err := c.write(messages); err != nil {
			c.fail(err)
			return
		}
	}
}

// write has no deadline: a connection that accepts no data cannot send a ping either, which ends it.
func (c *Conn) write(messages [][]byte) error {
	c.socket.cork()
	for _, message := range messages {
		if err := c.ws.Write(context.Background(), websocket.MessageText, message); err != nil {
			return err
		}
	}
	return c.socket.uncork()
}
