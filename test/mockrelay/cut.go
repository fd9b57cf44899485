package mockrelay

import (
	"maps"
	"net"
	"slices"
)

// Cut ends every connection and turns new ones away. The relay keeps its port and its events.
func (r *Relay) Cut() {
	var sockets []*socket
	r.locked(func() {
		r.cut = true
		sockets = slices.Collect(maps.Keys(r.sockets))
	})
	for _, s := range sockets {
		_ = s.Close()
	}
}

// Restore takes connections again.
func (r *Relay) Restore() { r.locked(func() { r.cut = r.closed }) }

// cuttable is a listener whose sockets the relay can find again.
type cuttable struct {
	net.Listener
	relay *Relay
}

func (l cuttable) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		r, s, admitted := l.relay, &socket{conn, l.relay}, false
		r.locked(func() {
			if admitted = !r.cut; admitted {
				r.sockets[s] = true
			} else {
				r.counters.Rejected++
			}
		})
		if admitted {
			return s, nil
		}
		_ = conn.Close()
	}
}

type socket struct {
	net.Conn
	relay *Relay
}

func (s *socket) Close() error {
	s.relay.locked(func() { delete(s.relay.sockets, s) })
	return s.Conn.Close()
}
