package load

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gobwas/ws"
)

// Proxy forwards to a relay, and counts and delays the relay's messages.
type Proxy struct {
	URL string
	// What the relay has sent: EVENT messages, and replies (EOSE, COUNT, NEG-MSG).
	Events, Replies atomic.Int64
	// Requests counts the REQ, COUNT and NEG-OPEN messages sent to the relay, and Bytes all that it sent on WebSockets.
	Requests, Bytes atomic.Int64

	server  *httptest.Server
	cancel  context.CancelFunc
	readers sync.WaitGroup
}

// StartProxy listens on loopback. Each HTTP or WebSocket round trip through it takes longer by delay.
func StartProxy(relay string, delay time.Duration) (*Proxy, error) {
	target, err := url.Parse(toHTTPURL(relay))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	p := &Proxy{cancel: cancel}
	p.server = httptest.NewServer(&httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(target)
			r.Out.Header.Del("Sec-WebSocket-Extensions") // compressed messages could not be classified
		},
		ModifyResponse: func(r *http.Response) error {
			time.Sleep(delay)
			if socket, upgraded := r.Body.(io.ReadWriteCloser); upgraded {
				r.Body = p.newCountingBody(ctx, p.meterSocket(socket), delay)
			}
			return nil
		},
		Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true},
		ErrorLog:  slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
	})
	p.URL = "ws://" + p.server.Listener.Addr().String()
	return p, nil
}

// Close ends the proxy and every connection through it.
func (p *Proxy) Close() {
	p.server.Close()
	p.cancel()
	p.readers.Wait()
}

type delayedFrame struct {
	bytes     []byte
	releaseAt time.Time
}

// countingBody is the relay's socket, read through a queue of delayed frames.
type countingBody struct {
	io.Writer
	cancel  context.CancelFunc
	frames  chan delayedFrame
	pending []byte
}

func (p *Proxy) newCountingBody(ctx context.Context, socket io.ReadWriteCloser, delay time.Duration) *countingBody {
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(ctx, func() { socket.Close() })
	w := &countingBody{Writer: socket, cancel: cancel, frames: make(chan delayedFrame, 1<<15)}
	p.readers.Go(func() {
		defer close(w.frames)
		for in := bufio.NewReaderSize(socket, 256<<10); ; {
			header, err := ws.ReadHeader(in)
			if err != nil || header.Length > maxMessage {
				return
			}
			frame := ws.Frame{Header: header, Payload: make([]byte, header.Length)}
			if _, err := io.ReadFull(in, frame.Payload); err != nil {
				return
			}
			p.countFrame(frame)
			select {
			case w.frames <- delayedFrame{ws.MustCompileFrame(frame), time.Now().Add(delay)}:
			case <-ctx.Done():
				return
			}
		}
	})
	return w
}

func (p *Proxy) countFrame(frame ws.Frame) {
	if frame.Header.OpCode != ws.OpText {
		return
	}
	switch verb, _, _ := bytes.Cut(frame.Payload, []byte(",")); string(verb) {
	case `["EVENT"`:
		p.Events.Add(1)
	case `["EOSE"`, `["COUNT"`, `["NEG-MSG"`:
		p.Replies.Add(1)
	}
}

func (w *countingBody) Read(buffer []byte) (int, error) {
	if len(w.pending) == 0 {
		frame, open := <-w.frames
		if !open {
			return 0, io.EOF
		}
		time.Sleep(time.Until(frame.releaseAt))
		w.pending = frame.bytes
	}
	n := copy(buffer, w.pending)
	w.pending = w.pending[n:]
	return n, nil
}

func (w *countingBody) Close() error {
	w.cancel()
	return nil
}
