package main

import (
	"bytes"
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// byteOrderMark also turns up inside files, where several were joined with cat.
const byteOrderMark = "\ufeff"

// maxTextFileBytes is room for a member list of a million keys.
const maxTextFileBytes = 128 << 20

// decodeText gives UTF-8 with lines that end in LF, and no mark at its start.
func decodeText(r io.Reader) io.Reader {
	return &newlineNormalizer{from: transform.NewReader(r, unicode.BOMOverride(transform.Nop))}
}

func readTextFile(name string) (string, error) {
	file, err := os.Open(name)
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(decodeText(file), maxTextFileBytes+1))
	if len(text) > maxTextFileBytes {
		return "", fmt.Errorf("%s is over %d MiB", name, maxTextFileBytes>>20)
	}
	return string(text), err
}

// newlineNormalizer turns CRLF and CR into LF.
type newlineNormalizer struct {
	from    io.Reader
	afterCR bool
}

func (l *newlineNormalizer) Read(p []byte) (int, error) {
	n, err := l.from.Read(p)
	if !l.afterCR && bytes.IndexByte(p[:n], '\r') < 0 {
		return n, err
	}
	kept := p[:0]
	for _, c := range p[:n] {
		if c == '\r' {
			kept = append(kept, '\n')
		} else if c != '\n' || !l.afterCR {
			kept = append(kept, c)
		}
		l.afterCR = c == '\r'
	}
	return len(kept), err
}
