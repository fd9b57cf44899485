// Package disk keeps a node's events and small state in its data directory, on BuntDB.
//
// # The directory, format 1
//
// The directory has mode 0700 and its files 0600.
//
//	perch.json          format version, role, a hash of the identity, the ID, and a checksum of these
//	perch.db            BuntDB's append-only log
//	perch.lock          held with flock by the one process that writes
//	perch.db.new        a rewrite in progress; removed at start
//	perch.db.suspect    an fsync failed, so the log is rewritten before it is trusted again
//	perch.db.tail-*     the torn end of an archive's log, kept for the operator
//	perch.*.damaged-*   a copy of an archive's file as it was before repair
//
// The log holds two commands in RESP framing, "set key value" and "del key".
// A key's first byte says what it names:
//
//	        key                                        value
//	event   'e' width seq firstSeen sum(4) check(2)    the event's JSON
//	state   's' name check(2)                          sum(4) text
//	mark    'm' check(2)                               sum(4) highest seq, in decimal
//
// Seq is big-endian in width bytes, so events sort in arrival order, and
// firstSeen is a zigzag varint. Sum is the CRC-32C of the key's bytes before it
// (for state and the mark, the whole key) and then the payload. Check is the low
// half of the CRC-32C of the rest of the key; it protects "del", which has no
// value. Both are big-endian. The mark carries the highest seq across compaction.
//
// No payload holds a line feed: wire JSON has none, and in a state's name and text
// '%' and line feed are written %25 and %0A. Framing needs several, so nothing
// that a user wrote can be parsed as a command when the reader resynchronises.
//
// # After a crash or damage
//
// BuntDB writes a commit in no fixed order, so a crash keeps any subset of what
// was written since the last [DB.Sync]. It also truncates silently at a damaged
// length, so [Open] checks every command before BuntDB sees the file:
//
//   - A torn or zero-filled end is truncated. An archive saves the truncated bytes
//     unless they are all zeros.
//   - After any other damage a cache starts empty. An archive keeps a copy of the
//     file and continues with every intact command. Where a deletion or a state's
//     newest value was lost, what it replaced comes back.
//   - A log without a readable perch.json may be the only copy of its events, so
//     it opens only as an archive.
//
// Each case is logged and gives the directory a new ID. A log that lost whole
// commands from its end is indistinguishable from one that never had them.
//
// A failed fsync may have dropped pages that a second fsync would report as
// written. From then on Sync fails and new events are refused, until
// [DB.Compact] has rewritten the log from memory.
package disk
