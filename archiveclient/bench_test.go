package archiveclient_test

import (
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/gobwas/ws"
	"github.com/gobwas/ws/wsutil"

	"github.com/perch/perch/archiveclient"
)

func memoryInUse() float64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc + m.StackInuse)
}

// BenchmarkIdleDialledConnections reports heap and stack for each plain-text
// connection. The server's side, which is in the figure too, is a bare socket.
func BenchmarkIdleDialledConnections(b *testing.B) {
	const n = 1000
	accepted := make(chan net.Conn, n)
	var dialCount atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if socket, _, _, err := ws.UpgradeHTTP(r, w); err == nil {
			if dialCount.Add(1) <= 3 { // after that many replies, Dial waits for none
				_, _ = wsutil.ReadClientText(socket)
				_ = wsutil.WriteServerText(socket, []byte(`["EOSE","1"]`))
			}
			accepted <- socket
		}
	}))
	defer server.Close()
	a := archiveclient.New(archiveclient.Config{URL: server.URL})
	for b.Loop() {
		before := memoryInUse()
		conns := make([]*archiveclient.Conn, n)
		for i := range conns {
			var err error
			if conns[i], err = a.Dial(b.Context(), nil, nil); err != nil {
				b.Fatal(err)
			}
		}
		b.ReportMetric((memoryInUse()-before)/n, "B/conn")
		for _, c := range conns {
			c.Close()
			<-c.Done()
			_ = (<-accepted).Close()
		}
	}
}
