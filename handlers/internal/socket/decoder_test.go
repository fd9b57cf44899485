package socket

import (
	"bytes"
	"errors"
	"io"
	"math"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/gobwas/ws"
	"github.com/gobwas/ws/wsflate"

	"github.com/perch/perch/handlers/internal/inbound"
)

// decoded is a message in a form that compares.
type decoded struct {
	op                   ws.OpCode
	payload              string
	compressed, tooLarge bool
}

// decodeInPieces feeds a stream to a decoder, step bytes at a time.
func decodeInPieces(t *testing.T, stream []byte, step, limit int) (messages []decoded, failed bool) {
	messageBudget := inbound.New(nil, math.MaxInt32)
	d := decoder{state: ws.StateExtended, reservation: messageBudget.NewReservation(netip.Addr{}, false)}
	defer func() {
		if d.release(); messageBudget.Used() != 0 {
			t.Errorf("%d bytes remain reserved", messageBudget.Used())
		}
	}()
	for piece := range slices.Chunk(slices.Clone(stream), step) {
		for data := piece; len(data) > 0; {
			m, rest, ok, err := d.next(data, limit)
			if err != nil {
				return messages, true
			}
			if ok && !d.isMidMessage() {
				d.release()
			}
			if ok {
				messages = append(messages, decoded{m.op, string(m.payload), m.compressed, errors.Is(m.discarded, errTooLarge)})
			}
			if held := len(d.partial.payload); held > max(limit, headSize) {
				t.Fatalf("holds %d bytes under a limit of %d", held, limit)
			}
			data = rest
		}
		clear(piece) // as the next user of a pooled buffer would
	}
	return messages, false
}

// decodePlainly is the model: it has the whole stream, and buffers everything.
func decodePlainly(stream []byte, limit int) (messages []decoded, failed bool) {
	in := bytes.NewReader(stream)
	var open decoded
	for {
		h, err := ws.ReadHeader(in)
		if err != nil {
			return messages, !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF)
		}
		state := ws.StateServerSide
		if open.op != 0 {
			state |= ws.StateFragmented
		}
		h, compressed, err := wsflate.UnsetBit(h)
		if err != nil || ws.CheckHeader(h, state) != nil {
			return messages, true
		}
		if h.Length > int64(in.Len()) {
			return messages, false
		}
		payload := make([]byte, h.Length)
		for i := range payload {
			masked, _ := in.ReadByte()
			payload[i] = masked ^ h.Mask[i%4]
		}
		if h.OpCode.IsControl() {
			messages = append(messages, decoded{op: h.OpCode, payload: string(payload)})
			continue
		}
		if h.OpCode != ws.OpContinuation {
			open = decoded{op: h.OpCode, compressed: compressed}
		}
		if open.payload += string(payload); h.Fin {
			if open.tooLarge = len(open.payload) > limit; open.tooLarge {
				open.payload = open.payload[:min(len(open.payload), headSize)]
			}
			messages, open = append(messages, open), decoded{}
		}
	}
}

func FuzzDecoderAgreesWithAPlainReader(f *testing.F) {
	long := strings.Repeat("0123456789", 600)
	for _, stream := range [][]byte{
		slices.Concat(textFrame(probe), textFrame(""), frame(ws.OpClose, true, 0, "\x03\xe8")),
		slices.Concat(frame(ws.OpText, false, compressedBit, "ab"), frame(ws.OpPing, true, 0, "p"), frame(ws.OpContinuation, true, 0, "cd")),
		slices.Concat(frame(ws.OpBinary, false, 0, long), frame(ws.OpContinuation, true, 0, long), textFrame(probe)),
		slices.Concat(textFrame(probe), []byte("\x81\xff\x00\x00\x00\x00\x00\x00\x00\x02maskab")),
		[]byte("\x81\xff\x7f\xff\xff\xff\xff\xff\xff\xffmask" + long),
	} {
		for _, step := range []uint16{0, 6, 5000, math.MaxUint16} {
			for _, limit := range []uint16{3, 4, 11_999, 12_000} {
				f.Add(stream, step, limit)
			}
		}
	}
	f.Fuzz(func(t *testing.T, stream []byte, step, limit uint16) {
		got, gotFailure := decodeInPieces(t, stream, int(step)+1, int(limit))
		expected, expectedFailure := decodePlainly(stream, int(limit))
		if gotFailure != expectedFailure || !reflect.DeepEqual(got, expected) {
			t.Errorf("got %.40v, failed %t; expected %.40v, failed %t", got, gotFailure, expected, expectedFailure)
		}
	})
}
