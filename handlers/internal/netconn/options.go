// Package netconn has what the transports share about writing to a client: buffer
// sizes, socket options, corking, and the budgets of output queues.
package netconn

import (
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// ChunkBytes is how much is encoded for one write, and so what a slow consumer retains.
	ChunkBytes = 128 << 10
	// smallChunkBytes replaces it while memory is short.
	smallChunkBytes = 8 << 10
	// MaxUnsentBytes caps the kernel's backlog for one socket, which would otherwise grow to megabytes.
	MaxUnsentBytes = 128 << 10

	// A container is charged for its sockets' buffers. Below smallMemoryBytes, those of a
	// few hundred clients would exceed its limit, so they are reduced at some cost in throughput.
	smallMemoryBytes = 512 << 20
	smallBufferBytes = 24 << 10
)

// GetChunkSize returns how many bytes to encode for one write.
func GetChunkSize(isMemoryShort bool) int {
	if isMemoryShort {
		return smallChunkBytes
	}
	return ChunkBytes
}

// LimitReceiveBuffer shrinks the receive buffer if memoryLimit is small. That must
// precede the TCP handshake, so socket is a listener's or a dialer's.
func LimitReceiveBuffer(socket syscall.RawConn, memoryLimit int64) {
	if memoryLimit < smallMemoryBytes {
		setOption(socket, unix.SOL_SOCKET, unix.SO_RCVBUF, smallBufferBytes)
	}
}

// GetSocket returns the socket of a plain TCP connection. It returns nil for any
// other type, such as a TLS connection, whose bytes may differ from its socket's.
func GetSocket(conn net.Conn) (socket syscall.RawConn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		socket, _ = tcp.SyscallConn() // fails only for a zero TCPConn
	}
	return socket
}

// LimitUnsent applies MaxUnsentBytes to a plain TCP connection, or less if memoryLimit is small.
func LimitUnsent(conn net.Conn, memoryLimit int64) {
	bytes := MaxUnsentBytes
	if memoryLimit < smallMemoryBytes {
		bytes = smallBufferBytes
	}
	if socket := GetSocket(conn); socket != nil {
		setOption(socket, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, bytes)
	}
}

// DiscardUnsent makes Close free a connection's backlog. Otherwise the kernel
// retains it for minutes, for a client that does not read.
func DiscardUnsent(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
}

// setOption ignores a kernel that lacks the option: only the bound on memory depends on it.
func setOption(socket syscall.RawConn, level, option, value int) {
	_ = socket.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), level, option, value) })
}
