package nostr

import "strconv"

// appendHead opens a message and appends its string arguments.
func appendHead(dst []byte, verb Verb, texts ...string) []byte {
	dst = append(append(append(dst, `["`...), verb...), '"')
	for _, text := range texts {
		dst = AppendString(append(dst, ','), text)
	}
	return dst
}

// AppendMessage appends a message whose arguments are all strings: CLOSE,
// CLOSED, NOTICE, a challenge, NEG-ERR, NEG-CLOSE, FEED or POSITION.
func AppendMessage(dst []byte, verb Verb, texts ...string) []byte {
	return append(appendHead(dst, verb, texts...), ']')
}

// AppendPublish appends a client's EVENT or AUTH.
func AppendPublish(dst []byte, verb Verb, e *Event) []byte {
	return append(append(append(appendHead(dst, verb), ','), e.JSON...), ']')
}

// AppendRequest appends a REQ or a client's COUNT.
func AppendRequest(dst []byte, verb Verb, sub string, filters ...Filter) []byte {
	dst = appendHead(dst, verb, sub)
	for i := range filters {
		dst = filters[i].AppendJSON(append(dst, ','))
	}
	return append(dst, ']')
}

// AppendEventHead appends what precedes the event's JSON in a relay's EVENT,
// which a closing bracket then ends. It is the same for a whole answer.
func AppendEventHead(dst []byte, sub string) []byte {
	return append(appendHead(dst, VerbEvent, sub), ',')
}

// AppendEvent appends a relay's EVENT.
func AppendEvent(dst []byte, sub string, e *Event) []byte {
	return append(append(AppendEventHead(dst, sub), e.JSON...), ']')
}

// AppendEOSE appends an EOSE, with a third element if there are hints.
func AppendEOSE(dst []byte, sub string, hints Hints) []byte {
	dst = appendHead(dst, VerbEOSE, sub)
	if hints != 0 {
		dst = appendList(append(dst, ','), hints.Words(), AppendString)
	}
	return append(dst, ']')
}

// AppendOK appends an OK.
func AppendOK(dst []byte, id ID, v Verdict) []byte {
	dst = appendHex(append(appendHead(dst, VerbOK), ','), id[:])
	dst = strconv.AppendBool(append(dst, ','), v.Accepted)
	return append(AppendString(append(dst, ','), v.Message), ']')
}

// AppendCount appends a relay's COUNT.
func AppendCount(dst []byte, sub string, count int64, approximate bool) []byte {
	dst = strconv.AppendInt(append(appendHead(dst, VerbCount, sub), `,{"count":`...), count, 10)
	if approximate {
		dst = append(dst, `,"approximate":true`...)
	}
	return append(dst, "}]"...)
}

// AppendNegOpen appends a NEG-OPEN.
func AppendNegOpen(dst []byte, sub string, f *Filter, payload []byte) []byte {
	dst = f.AppendJSON(append(appendHead(dst, VerbNegOpen, sub), ','))
	return append(appendHex(append(dst, ','), payload), ']')
}

// AppendNegMsg appends a NEG-MSG.
func AppendNegMsg(dst []byte, sub string, payload []byte) []byte {
	return append(appendHex(append(appendHead(dst, VerbNegMsg, sub), ','), payload), ']')
}
