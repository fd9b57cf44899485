package load

import (
	"bytes"
	"io"
	"strings"

	"github.com/gobwas/ws"
	"github.com/gobwas/ws/wsflate"
	"github.com/klauspost/compress/flate"
)

const (
	deflateWindow = 32 << 10
	// deflateEnd is the flush marker that RFC 7692 strips, and a final empty block.
	deflateEnd = "\x00\x00\xff\xff\x01\x00\x00\xff\xff"
)

func offerDeflate(dialer *ws.Dialer) {
	const anyWindow = 1 // wsflate's way to write the parameter without a value
	dialer.Extensions = append(dialer.Extensions, wsflate.Parameters{ClientMaxWindowBits: anyWindow}.Option())
}

// acceptDeflate returns nil if the relay declined the extension.
func acceptDeflate(handshake ws.Handshake) *inflater {
	for _, extension := range handshake.Extensions {
		if string(extension.Name) == wsflate.ExtensionName {
			_, noContextTakeover := extension.Parameters.Get("server_no_context_takeover")
			return &inflater{hasContextTakeover: !noContextTakeover, reader: flate.NewReader(strings.NewReader(""))}
		}
	}
	return nil
}

type inflater struct {
	hasContextTakeover bool // a message may refer to earlier ones
	reader             io.ReadCloser
	deflated, plain    bytes.Buffer
}

func (z *inflater) inflate(message []byte) ([]byte, error) {
	z.deflated.Reset()
	z.deflated.Write(message)
	z.deflated.WriteString(deflateEnd)
	if z.hasContextTakeover {
		z.plain.Next(max(z.plain.Len()-deflateWindow, 0))
	} else {
		z.plain.Reset()
	}
	history := z.plain.Len()
	if err := z.reader.(flate.Resetter).Reset(&z.deflated, z.plain.Bytes()); err != nil {
		return nil, err
	}
	_, err := z.plain.ReadFrom(io.LimitReader(z.reader, maxMessage))
	return z.plain.Bytes()[history:], err
}
