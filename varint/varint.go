// Package varint encodes integers in as few bytes as their size needs.
//
// The encoding is LEB128, as in [encoding/binary]: seven bits to a byte, lowest
// first, with the top bit set on every byte but the last. Unlike that package,
// this one accepts only the shortest form, so each value has exactly one encoding.
package varint

import (
	"encoding/binary"
	"errors"
)

// MaxLen is the length of the longest encoding.
const MaxLen = binary.MaxVarintLen64

var (
	// ErrTruncated means that the input ended before the number did.
	ErrTruncated = errors.New("varint: input ends inside a number")
	// ErrOverlong means that a number exceeds 64 bits or is padded with zeros.
	ErrOverlong = errors.New("varint: number exceeds 64 bits or is not in its shortest form")
)

// Append appends the encoding of v to dst.
func Append(dst []byte, v uint64) []byte {
	return binary.AppendUvarint(dst, v)
}

// AppendSigned appends v in zigzag form, which keeps small negative numbers short.
func AppendSigned(dst []byte, v int64) []byte {
	return binary.AppendVarint(dst, v)
}

// Decode returns the number at the start of src and the length of its encoding.
func Decode(src []byte) (v uint64, n int, err error) {
	if len(src) > 0 && src[0] < 0x80 {
		return uint64(src[0]), 1, nil
	}
	v, n = binary.Uvarint(src)
	switch {
	case n == 0 && len(src) < MaxLen:
		return 0, 0, ErrTruncated
	case n <= 0 || src[n-1] == 0:
		return 0, 0, ErrOverlong
	}
	return v, n, nil
}

// Cut returns the number at the start of src and the bytes after it. It is for
// trusted input: unlike Decode it is inlined, and it panics if src is truncated.
func Cut(src []byte) (v uint64, rest []byte) {
	for i := 0; ; i++ {
		v |= uint64(src[i]&0x7f) << (7 * i & 63)
		if src[i] < 0x80 {
			return v, src[i+1:]
		}
	}
}

// DecodeSigned is Decode for a number written by AppendSigned.
func DecodeSigned(src []byte) (v int64, n int, err error) {
	u, n, err := Decode(src)
	return int64(u>>1) ^ -int64(u&1), n, err
}
