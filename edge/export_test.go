package edge

import "github.com/perch/perch/cache"

// Store lets tests inspect the store past all access rules.
func (n *Node) Store() *cache.Store { return n.env.Store }
