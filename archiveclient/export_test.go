package archiveclient

import "github.com/perch/perch/nostr"

// Publishers returns how many callers of Publish wait for the verdict on an id.
func (a *Archive) Publishers(id nostr.ID) int {
	c, err := a.getWriteConn(a.writes.lifetime)
	if err != nil {
		return 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if p := c.verdicts[id]; p != nil {
		return p.waiters
	}
	return 0
}
