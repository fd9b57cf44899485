package socket

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"runtime"
	"slices"

	"github.com/gobwas/ws/wsflate"
	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/klauspost/compress/flate"

	"github.com/perch/perch/handlers/internal/netconn"
	"github.com/perch/perch/internal/budget"
	"github.com/perch/perch/nostr"
)

const (
	// minCompressed is the size below which a message saves too few bytes to
	// justify building its Huffman tables.
	minCompressed = 256
	// Below minMatched a message is mostly hex with few repeats. Huffman coding
	// alone takes a third off it, where the fast matcher gives up and stores it.
	minMatched = 2 << 10
	// tailBudget bounds the memory in cached compressed events.
	tailBudget = 8 << 20
	// tailOverhead is about what a cache entry costs besides its bytes.
	tailOverhead = 320
	// maxNormalRatio is far more than keys, signatures and prose inflate by.
	maxNormalRatio = 64
	// freeInflation is too little work to charge for, at any ratio.
	freeInflation = 8 << 10

	// syncMarker ends every flushed block; RFC 7692 leaves it off the wire.
	syncMarker = "\x00\x00\xff\xff"
	// finalBlock is an empty last block, which makes a message a whole stream.
	finalBlock          = "\x01\x00\x00\xff\xff"
	storedBlockOverhead = 5
)

// noContextTakeover applies to both directions, so that a connection keeps no compression state.
var noContextTakeover = wsflate.Parameters{ServerNoContextTakeover: true, ClientNoContextTakeover: true}

// codec is permessage-deflate for all connections.
type codec struct {
	coders    netconn.Pool[deflater] // Huffman coding alone
	matchers  netconn.Pool[deflater]
	inflaters netconn.Pool[inflater]
	// slots bounds how many of those are in use. Each takes about a mebibyte, and
	// more than there are cores only wait with it.
	slots chan struct{}

	tails     *lru.Cache[tailKey, string]
	tailBytes *budget.Budget
}

// tailKey fixes an event's JSON: one id can carry several valid signatures.
type tailKey struct {
	id  nostr.ID
	sig [64]byte
}

type deflater struct {
	writer *flate.Writer
	in     []byte
	out    bytes.Buffer
}

type inflater struct {
	reader io.ReadCloser
	in     bytes.Reader
}

func newCodec(root *budget.Budget) *codec {
	c := &codec{slots: make(chan struct{}, 2*runtime.GOMAXPROCS(0)), tailBytes: budget.New(root, tailBudget)}
	c.tails, _ = lru.NewWithEvict(math.MaxInt, func(_ tailKey, tail string) { // fails only for a size below 1
		c.tailBytes.Release(int64(len(tail) + tailOverhead))
	})
	return c
}

// deflate returns the payload of a compressed message, or "" if that would have to wait.
func (c *codec) deflate(text, closer string) string {
	select {
	case c.slots <- struct{}{}:
		defer func() { <-c.slots }()
	default:
		return ""
	}
	deflaters, level := &c.matchers, flate.BestSpeed
	if len(text)+len(closer) < minMatched {
		deflaters, level = &c.coders, flate.HuffmanOnly
	}
	d := deflaters.Get()
	defer deflaters.Put(d)
	d.out.Reset()
	// The level is valid and a bytes.Buffer takes all, so nothing here fails.
	if d.writer == nil {
		d.writer, _ = flate.NewWriter(&d.out, level)
	}
	d.writer.Reset(&d.out)
	d.in = append(append(d.in[:0], text...), closer...)
	_, _ = d.writer.Write(d.in)
	_ = d.writer.Flush()
	return string(d.out.Bytes()[:d.out.Len()-len(syncMarker)])
}

// getEventTail returns the compressed end of an EVENT message: the event and the
// closing bracket. DEFLATE blocks can be joined at byte boundaries, so this
// follows any subscription's head, and an event is compressed once for all.
// Like deflate, it may return "".
func (c *codec) getEventTail(e *nostr.Event) string {
	key := tailKey{e.ID, e.Signature()}
	if tail, ok := c.tails.Get(key); ok {
		return tail
	}
	tail := c.deflate(e.JSON, "]")
	if tail == "" {
		return ""
	}
	if isDuplicate, _ := c.tails.ContainsOrAdd(key, tail); !isDuplicate {
		c.tailBytes.ForceReserve(int64(len(tail) + tailOverhead))
	}
	for c.tailBytes.Used() > c.tailBytes.Limit() {
		c.tails.RemoveOldest()
	}
	return tail
}

// appendStoredBlock appends a short text as an uncompressed DEFLATE block.
func appendStoredBlock(dst, text []byte) []byte {
	dst = binary.LittleEndian.AppendUint16(append(dst, 0), uint16(len(text)))
	return append(binary.LittleEndian.AppendUint16(dst, ^uint16(len(text))), text...)
}

// inflate replaces m's payload with its decompressed form. It stops past limit,
// however much more there would be, and marks the message as discarded.
func (c *codec) inflate(m *message, limit int) error {
	if m.discarded != nil {
		limit = headSize
	}
	c.slots <- struct{}{}
	defer func() { <-c.slots }()
	z := c.inflaters.Get()
	defer c.inflaters.Put(z)
	z.in.Reset(slices.Concat(m.payload, []byte(syncMarker+finalBlock)))
	defer z.in.Reset(nil)
	if z.reader == nil {
		z.reader = flate.NewReader(&z.in)
	} else if err := z.reader.(flate.Resetter).Reset(&z.in, nil); err != nil {
		return err
	}
	plain, err := io.ReadAll(io.LimitReader(z.reader, int64(limit)+1))
	switch {
	case m.discarded != nil: // only the head is here, so the stream must break off
	case len(plain) > limit:
		m.discarded, plain = errTooLarge, plain[:min(len(plain), headSize)]
	case err != nil:
		return errors.New("the message is not valid DEFLATE data")
	}
	m.payload = plain
	return nil
}
