package varint_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"testing"

	"pgregory.net/rapid"

	"github.com/perch/perch/varint"
)

func TestEveryNumberSurvivesARoundTripAndNoPrefixOfItDecodes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		expected := rapid.Uint64().Draw(t, "number")
		encoded := varint.Append(nil, expected)
		size := len(encoded)
		encoded = append(encoded, "rest"...)
		if got, n, err := varint.Decode(encoded); got != expected || n != size || err != nil {
			t.Fatalf("Decode = %d, %d, %v", got, n, err)
		}
		if got, rest := varint.Cut(encoded); got != expected || string(rest) != "rest" {
			t.Fatalf("Cut = %d, %q", got, rest)
		}
		for cut := range size {
			if _, _, err := varint.Decode(encoded[:cut]); !errors.Is(err, varint.ErrTruncated) {
				t.Fatalf("the first %d bytes gave %v", cut, err)
			}
		}
	})
}

func TestEverySignedNumberSurvivesARoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		expected := rapid.Int64().Draw(t, "number")
		encoded := varint.AppendSigned(nil, expected)
		if got, n, err := varint.DecodeSigned(encoded); got != expected || n != len(encoded) || err != nil {
			t.Fatalf("DecodeSigned = %d, %d, %v", got, n, err)
		}
	})
}

func TestTheEncodingIsLEB128(t *testing.T) {
	for v, expected := range map[uint64]string{
		0: "\x00", 127: "\x7f", 128: "\x80\x01", 624485: "\xe5\x8e\x26",
		math.MaxUint64: "\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
	} {
		if got := varint.Append(nil, v); string(got) != expected {
			t.Errorf("%d is encoded as %x, expected %x", v, got, expected)
		}
	}
}

func TestBadInputIsRefusedWithItsCause(t *testing.T) {
	for input, expected := range map[string]error{
		"\x80":     varint.ErrTruncated,
		"\x80\x00": varint.ErrOverlong,
		"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x02":     varint.ErrOverlong,
		"\x80\x80\x80\x80\x80\x80\x80\x80\x80\x80":     varint.ErrOverlong,
		"\x80\x80\x80\x80\x80\x80\x80\x80\x80\x80\x01": varint.ErrOverlong,
	} {
		if _, _, err := varint.Decode([]byte(input)); !errors.Is(err, expected) {
			t.Errorf("Decode(%x) = %v, expected %v", input, err, expected)
		}
	}
}

func FuzzDecodeAcceptsOnlyWhatAppendWrites(f *testing.F) {
	f.Add([]byte{0x80, 0x00})
	f.Add(binary.AppendUvarint(nil, math.MaxUint64))
	f.Fuzz(func(t *testing.T, input []byte) {
		v, n, err := varint.Decode(input)
		if err == nil && !bytes.Equal(varint.Append(nil, v), input[:n]) {
			t.Fatalf("%x decoded as %d", input[:n], v)
		}
	})
}

func BenchmarkDecode(b *testing.B) {
	var encoded []byte
	for gap := range uint64(1000) {
		encoded = varint.Append(encoded, gap)
	}
	b.SetBytes(int64(len(encoded)))
	for b.Loop() {
		for rest := encoded; len(rest) > 0; {
			_, n, err := varint.Decode(rest)
			if err != nil {
				b.Fatal(err)
			}
			rest = rest[n:]
		}
	}
}
