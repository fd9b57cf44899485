package load

import (
	"bufio"
	"bytes"
	"errors"
	"io"

	"github.com/gobwas/ws"
)

// meteredSocket is a connection to the relay that updates Proxy.Requests and Proxy.Bytes.
type meteredSocket struct {
	io.ReadWriteCloser
	proxy  *Proxy
	parser *io.PipeWriter // receives a copy of the client's frames
}

func (p *Proxy) meterSocket(socket io.ReadWriteCloser) io.ReadWriteCloser {
	frames, parser := io.Pipe()
	go func() { frames.CloseWithError(p.countRequests(bufio.NewReader(frames))) }()
	return &meteredSocket{socket, p, parser}
}

// countRequests reads client frames until an error occurs.
func (p *Proxy) countRequests(frames io.Reader) error {
	for {
		header, err := ws.ReadHeader(frames)
		if err != nil {
			return err
		}
		payload, err := io.ReadAll(io.LimitReader(frames, header.Length))
		if err != nil {
			return err
		}
		if header.OpCode != ws.OpText {
			continue
		}
		ws.Cipher(payload, header.Mask, 0)
		switch verb, _, _ := bytes.Cut(payload, []byte(",")); string(verb) {
		case `["REQ"`, `["COUNT"`, `["NEG-OPEN"`:
			p.Requests.Add(1)
		}
	}
}

func (s *meteredSocket) Read(buffer []byte) (int, error) {
	n, err := s.ReadWriteCloser.Read(buffer)
	s.proxy.Bytes.Add(int64(n))
	return n, err
}

func (s *meteredSocket) Write(data []byte) (int, error) {
	if _, err := s.parser.Write(data); err != nil {
		return 0, err
	}
	return s.ReadWriteCloser.Write(data)
}

func (s *meteredSocket) Close() error {
	return errors.Join(s.parser.Close(), s.ReadWriteCloser.Close())
}
