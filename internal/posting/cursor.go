package posting

import "github.com/perch/perch/nostr"

// BlockSource supplies the blocks of a list that is not in memory, to one cursor.
// After an I/O error it should end the list, and keep the error for its owner.
type BlockSource interface {
	// ReadBlocks returns one or more blocks that follow those read so far, oldest
	// first, or none at the end of the list. It may skip blocks whose postings all
	// sort before from. The blocks must stay valid until the next call.
	ReadBlocks(from Bound) []Block
}

// Cursor reads a list in result order. It is a concrete type, so that reading a
// posting takes no interface call.
type Cursor struct {
	block  Block   // the unread part of the current block
	older  []Block // the loaded blocks that follow, oldest first
	source BlockSource
}

// NewCursor returns a cursor over first and then the blocks of source, which may be nil.
func NewCursor(first Block, source BlockSource) Cursor { return Cursor{block: first, source: source} }

// Current returns the posting at the cursor.
func (c *Cursor) Current() Posting { return c.block.first() }

// Next advances by one posting, and reports whether there is one.
func (c *Cursor) Next() bool { return c.block.next() || c.nextBlock(Bound{Time: nostr.Forever}) }

func (c *Cursor) nextBlock(from Bound) bool {
	if len(c.older) == 0 && c.source != nil {
		c.older = c.source.ReadBlocks(from)
	}
	if len(c.older) == 0 {
		return false
	}
	c.enterBlock(len(c.older) - 1)
	return true
}

func (c *Cursor) enterBlock(i int) { c.block, c.older = c.older[i], c.older[:i] }

// Seek skips the postings before b, and reports whether any are left.
func (c *Cursor) Seek(b Bound, events Events) bool {
	for c.Current().Before(b, events) {
		if i := countBlocksFrom(c.older, b, events); i < len(c.older) {
			c.enterBlock(i)
		}
		for c.block.skip(b.Time) {
			if !c.Current().Before(b, events) {
				return true
			}
		}
		if !c.nextBlock(b) {
			return false
		}
	}
	return true
}

// countBlocksSince counts the blocks in c.older whose first Time is at least since.
func (c *Cursor) countBlocksSince(since int64) int {
	if since <= 0 {
		return len(c.older)
	}
	return len(c.older) - countBlocksFrom(c.older, Bound{Time: since - 1}, nil)
}

// EstimateSince returns an upper bound of CountSince, given that the whole list
// has listLength postings. It decodes and reads no block.
func (c *Cursor) EstimateSince(since int64, listLength uint32) uint32 {
	if c.source != nil {
		return listLength
	}
	return min(listLength, c.block.Count+uint32(c.countBlocksSince(since))*maxBlockLength)
}

// CountSince consumes the cursor, and counts the postings whose Time is at least since.
func (c *Cursor) CountSince(since int64) (count int) {
	for more := true; more; more = c.nextBlock(Bound{Time: nostr.Forever}) {
		// A block that is followed by one in range is in range as a whole.
		if last := len(c.older) - c.countBlocksSince(since); last < len(c.older) {
			count += int(c.block.Count)
			for i := last + 1; i < len(c.older); i++ {
				count += int(c.older[i].Count)
			}
			c.enterBlock(last)
		}
		for inBlock := true; inBlock; inBlock = c.block.next() {
			if c.block.Time < since {
				return count
			}
			count++
		}
	}
	return count
}
