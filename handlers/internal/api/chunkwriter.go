package api

import "github.com/perch/perch/handlers/internal/netconn"

// chunkWriter batches text into writes. Unlike a bufio.Writer it has only as much
// buffer as the text needs, which counts when thousands of streams write at once.
type chunkWriter struct {
	buffer []byte
	size   int // of a write
	write  func([]byte) error
	err    error
}

// writeChunks passes the text that fill adds to write, and returns the first error.
func (a *API) writeChunks(write func([]byte) error, fill func(*chunkWriter)) error {
	p := a.chunkWriters.Get()
	p.write, p.size = write, netconn.GetChunkSize(a.node.Memory().IsShort())
	fill(p)
	p.flush()
	err := p.err
	*p = chunkWriter{buffer: p.buffer}
	a.chunkWriters.Put(p)
	return err
}

func (p *chunkWriter) add(text string) {
	for room := p.size - len(p.buffer); len(text) > room && p.err == nil; room = p.size {
		room = max(room, 0) // a few bytes may have been appended past it
		p.buffer, text = append(p.buffer, text[:room]...), text[room:]
		p.flush()
	}
	if p.err == nil {
		p.buffer = append(p.buffer, text...)
	}
}

func (p *chunkWriter) flush() {
	if p.err == nil {
		p.err = p.write(p.buffer)
	}
	p.buffer = p.buffer[:0]
}
