package load

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"github.com/gobwas/ws"

	"github.com/perch/perch/test/fixture"
)

const maxMessage = 64 << 20

// Options configure a connection.
type Options struct {
	Compress bool // offer permessage-deflate as a browser does, and fail if it is declined
	Buffer   int  // bytes to read at once; 256 KiB if zero
}

// Conn is a WebSocket to a relay. One goroutine may read while another writes.
type Conn struct {
	socket  net.Conn
	release func() bool

	// Used only by the reading goroutine.
	in        *bufio.Reader
	received  int
	assembled []byte // a message that is fragmented or larger than the buffer
	inflater  *inflater
	idle      bool // reads have no deadline

	// Used only by the writing goroutine.
	out     []byte
	queries int
	open    string // the subscription that the last query left open
}

// Dial connects to a relay on loopback and requests hints. The connection closes when ctx ends.
func Dial(ctx context.Context, url string, options Options) (*Conn, error) {
	dialer := ws.Dialer{NetDial: dial, Timeout: ioTimeout}
	if options.Compress {
		offerDeflate(&dialer)
	}
	socket, buffered, handshake, err := dialer.Dial(ctx, fixture.AddHintsParameter(url))
	if err != nil {
		return nil, fmt.Errorf("connecting to %s: %w", url, err)
	}
	c := &Conn{socket: socket, release: context.AfterFunc(ctx, func() { socket.Close() })}
	var source io.Reader = deadlineReader{c}
	if buffered != nil {
		initialBytes, _ := buffered.Peek(buffered.Buffered())
		source = io.MultiReader(bytes.NewReader(initialBytes), source)
	}
	c.in = bufio.NewReaderSize(source, cmp.Or(options.Buffer, 256<<10))
	if options.Compress {
		if c.inflater = acceptDeflate(handshake); c.inflater == nil {
			c.Close()
			return nil, errors.New("the relay declined permessage-deflate")
		}
	}
	return c, nil
}

// Close drops the connection.
func (c *Conn) Close() {
	c.release()
	c.socket.Close()
}

type deadlineReader struct{ *Conn }

func (r deadlineReader) Read(p []byte) (int, error) {
	if !r.idle {
		if err := r.socket.SetReadDeadline(time.Now().Add(ioTimeout)); err != nil {
			return 0, err
		}
	}
	return r.socket.Read(p)
}

// queueMessage adds a text message, made of the parts, to what flush will send.
func (c *Conn) queueMessage(parts ...string) { c.out = appendMasked(c.out, ws.OpText, parts...) }

func (c *Conn) flush() error {
	if len(c.out) == 0 {
		return nil
	}
	if err := c.socket.SetWriteDeadline(time.Now().Add(ioTimeout)); err != nil {
		return err
	}
	_, err := c.socket.Write(c.out)
	c.out = c.out[:0]
	return err
}

func appendMasked(dst []byte, op ws.OpCode, parts ...string) []byte {
	header := ws.Header{Fin: true, OpCode: op, Masked: true, Mask: [4]byte{0x6c, 0x6f, 0x61, 0x64}}
	for _, part := range parts {
		header.Length += int64(len(part))
	}
	frame := bytes.NewBuffer(dst)
	_ = ws.WriteHeader(frame, header) // writing to a bytes.Buffer never fails
	start := frame.Len()
	for _, part := range parts {
		frame.WriteString(part)
	}
	ws.Cipher(frame.Bytes()[start:], header.Mask, 0)
	return frame.Bytes()
}

// readMessage returns the relay's next message, which is valid until the next call.
func (c *Conn) readMessage() ([]byte, error) {
	c.assembled = c.assembled[:0]
	compressed := false
	for {
		header, err := c.readHeader()
		if err != nil {
			return nil, err
		}
		offset := len(c.assembled)
		payload, err := c.readPayload(header)
		if err != nil {
			return nil, err
		}
		compressed = compressed || header.Rsv1()
		switch {
		case header.OpCode.IsControl():
			if err := c.handleControlFrame(header.OpCode, payload[offset:]); err != nil {
				return nil, err
			}
			c.assembled = c.assembled[:offset]
		case header.Fin && compressed:
			return c.inflater.inflate(payload)
		case header.Fin:
			return payload, nil
		}
	}
}

// readHeader is ws.ReadHeader without its allocation, which would be one for each event.
func (c *Conn) readHeader() (ws.Header, error) {
	head, err := c.in.Peek(2)
	if err != nil {
		return ws.Header{}, err
	}
	header := ws.Header{Fin: head[0]&0x80 != 0, Rsv: head[0] >> 4 & 7, OpCode: ws.OpCode(head[0] & 0xf), Length: int64(head[1])}
	switch header.Length {
	case 126:
		head, err = c.in.Peek(4)
	case 127:
		head, err = c.in.Peek(10)
	}
	if len(head) > 2 {
		header.Length = 0
		for _, digit := range head[2:] {
			header.Length = header.Length<<8 | int64(digit)
		}
	}
	switch {
	case err != nil:
		return header, err
	case head[1]&0x80 != 0 || (header.Rsv1() && c.inflater == nil):
		return header, fmt.Errorf("the relay sent a frame that begins %x", head)
	case header.Length < 0 || header.Length > int64(maxMessage-len(c.assembled)):
		return header, fmt.Errorf("the relay sent a message over %d bytes", maxMessage)
	}
	c.received += len(head) + int(header.Length)
	_, err = c.in.Discard(len(head))
	return header, err
}

// readPayload returns the message so far, straight from the buffer where it can.
func (c *Conn) readPayload(header ws.Header) ([]byte, error) {
	offset, length := len(c.assembled), int(header.Length)
	if header.Fin && offset == 0 && length <= c.in.Size() {
		payload, err := c.in.Peek(length)
		if err == nil {
			_, err = c.in.Discard(length)
		}
		return payload, err
	}
	c.assembled = slices.Grow(c.assembled, length)[:offset+length]
	_, err := io.ReadFull(c.in, c.assembled[offset:])
	return c.assembled, err
}

func (c *Conn) handleControlFrame(op ws.OpCode, payload []byte) error {
	switch op {
	case ws.OpPing:
		if err := c.socket.SetWriteDeadline(time.Now().Add(ioTimeout)); err != nil {
			return err
		}
		_, err := c.socket.Write(appendMasked(nil, ws.OpPong, string(payload)))
		return err
	case ws.OpClose:
		code, reason := ws.ParseCloseFrameData(payload)
		return fmt.Errorf("the relay closed the connection: %d %q", code, reason)
	default:
		return nil
	}
}
