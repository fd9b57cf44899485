package gossip

import (
	"bytes"
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"reflect"
	"sync/atomic"
	"testing"
	"time"

	"github.com/r3labs/sse/v2"
	"pgregory.net/rapid"

	"github.com/perch/perch/internal/budget"
)

func encodeEntry(payload []byte, seq uint64) []byte {
	return (&frame{kind: kindEntry, seq: seq, clock: time.Second}).appendTrailer(encodeBody(payload))
}

func readFirstFrame(stream []byte) (frame, error) {
	return readFrame(sse.NewEventStreamReader(bytes.NewReader(stream), maxFrameSize), new(atomic.Int64))
}

func TestAnEntryIsReadWholeOrNotAtAll(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := max(0, rapid.IntRange(0, 3).Draw(t, "parts")*partSize+rapid.IntRange(-4, 4).Draw(t, "extra"))
		payload := bytes.Repeat([]byte{rapid.Byte().Draw(t, "fill")}, size)
		seq := rapid.Uint64().Draw(t, "seq")
		stream := encodeEntry(payload, seq)
		f, err := readFirstFrame(stream)
		if err != nil || f.seq != seq || f.clock != time.Second || !bytes.Equal(f.data, payload) {
			t.Fatalf("read entry %d of %d bytes: %v", f.seq, len(f.data), err)
		}
		missing := rapid.IntRange(len("y\n\n"), len(stream)).Draw(t, "missing")
		if _, err := readFirstFrame(stream[:len(stream)-missing]); err == nil {
			t.Fatal("a cut entry was read")
		}
	})
}

func FuzzFrames(f *testing.F) {
	f.Add(encodeEntry([]byte("payload"), 7))
	f.Add((&frame{kind: kindResume, clock: 2, data: []byte(`{"Epoch":3,"Seq":1,"ResyncID":4}`)}).appendTo(nil))
	f.Add((&frame{kind: kindHeartbeat}).appendTo([]byte("data: AA==\nid: 0 0\nevent: part\n\n")))
	f.Fuzz(func(t *testing.T, stream []byte) {
		got, err := readFirstFrame(stream)
		if err != nil {
			return
		}
		again, err := parseFrame(bytes.TrimSuffix(got.appendTo(nil), []byte("\n\n")))
		sameData := bytes.Equal(got.data, again.data)
		got.data, again.data = nil, nil
		if err != nil || !sameData || !reflect.DeepEqual(got, again) || got.clock < 0 || got.kind == kindPart {
			t.Fatalf("%+v came back as %+v, %v", got, again, err)
		}
	})
}

type constantGroup struct{ Replica }

func (constantGroup) Group() string { return "" }

func TestTheLogKeepsItsSizeWhileTheNodeBudgetIsExhausted(t *testing.T) {
	const limit = 10_000
	root := budget.New(nil, 0)
	l := newFeedLog(&Config{Replica: constantGroup{}, LogBytes: limit, Memory: root})
	for size := range 2000 {
		l.add(encodeBody(make([]byte, size)), time.Now())
		stored, charged := int64(len(bytes.Join(l.entries.Items(), nil))), root.Used()
		if stored > charged || charged > limit || size > 100 && stored < limit/2 {
			t.Fatalf("the log holds %d bytes and is charged %d", stored, charged)
		}
	}
}

func TestAgeIsNeverTooLowAndStaysCloseWhileClocksDrift(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rate := 1 + rapid.Float64Range(-9e-4, 9e-4).Draw(t, "drift")
		reading := func(at time.Duration) time.Duration { return time.Hour + time.Duration(float64(at)*rate) }
		var clock sourceClock
		var start time.Time
		for at := time.Second; at < time.Hour; at += 2 * time.Second {
			clock.observe(start.Add(at), reading(at+5*time.Millisecond))
			const age = time.Second
			got := clock.estimateAge(start.Add(at+2*age), reading(at+age))
			if got < age || got > age+20*time.Millisecond {
				t.Fatalf("after %v an entry of %v is said to be %v old", at, age, got)
			}
		}
	})
}

func TestEachEndOfTheLinkRefusesAnotherKey(t *testing.T) {
	derive := func(key byte) *tls.Config {
		_, link, err := deriveSecrets([32]byte{key})
		if err != nil {
			t.Fatal(err)
		}
		return link
	}
	unverifying := derive(2)
	unverifying.VerifyConnection = nil
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	handshake := func(client, server *tls.Config) (clientErr, serverErr error) {
		out, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		defer out.Close()
		in, err := listener.Accept()
		if err != nil {
			t.Fatal(err)
		}
		defer in.Close()
		served := make(chan error)
		go func() { served <- tls.Server(in, server).Handshake() }()
		return tls.Client(out, client).Handshake(), <-served
	}
	if err := errors.Join(handshake(derive(1), derive(1))); err != nil {
		t.Errorf("with one key: %v", err)
	}
	if _, err := handshake(unverifying, derive(1)); !errors.Is(err, errWrongKey) {
		t.Errorf("the server said %v", err)
	}
	if err, _ := handshake(derive(1), unverifying); !errors.Is(err, errWrongKey) {
		t.Errorf("the client said %v", err)
	}
}

func TestAWildcardAdvertisesTheMostReachableAddress(t *testing.T) {
	for _, c := range []struct {
		have     []string
		ipv6     bool
		expected string
	}{
		{[]string{"127.0.0.1", "203.0.113.5", "10.0.0.2", "10.0.0.1", "fdaa::3"}, false, "10.0.0.2"},
		{[]string{"::1", "10.0.0.2", "fe80::1", "2001:db8::1", "fdaa::3"}, true, "fdaa::3"},
		{[]string{"127.0.0.1", "2001:db8::1"}, false, "2001:db8::1"},
		{[]string{"fe80::1", "::1", "127.0.0.1"}, false, "127.0.0.1"},
	} {
		var ips []netip.Addr
		for _, ip := range c.have {
			ips = append(ips, netip.MustParseAddr(ip))
		}
		if got := selectMostReachable(ips, c.ipv6).String(); got != c.expected {
			t.Errorf("of %v chose %s, expected %s", c.have, got, c.expected)
		}
	}
}
