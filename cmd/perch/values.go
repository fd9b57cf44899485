package main

import (
	"encoding/hex"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"github.com/dustin/go-humanize"
	"golang.org/x/net/http/httpguts"

	"github.com/perch/perch/archiveclient"
	"github.com/perch/perch/nostr"
)

// The types of settings that have no standard type.
type (
	byteSize  int64
	delay     time.Duration     // may be zero
	toggle    struct{ on bool } // not a bool, since kong would then not parse "--rate-limit off"
	hintsMode string
	logFormat string
	path      string // of a file or directory
	address   string // to listen at
	header    string
	hostName  string
	relayURL  string
	pubKey    string // in hex
)

// newTypeMappers returns the parser of each type of setting. No number may be zero,
// which the package that receives it would replace with its default.
func newTypeMappers() []kong.Option {
	return []kong.Option{
		mapChecked("a whole number from 1 to 2147483647", func(text string) (int, bool) {
			n, err := strconv.ParseInt(strings.ReplaceAll(text, "_", ""), 10, 32)
			return int(n), err == nil && n >= 1
		}),
		mapChecked("a number above 0 and up to a billion", func(text string) (float64, bool) {
			n, err := strconv.ParseFloat(text, 64)
			return n, err == nil && n > 0 && n <= 1e9
		}),
		mapChecked("a size such as 8MB or 1.5GiB", func(text string) (byteSize, bool) {
			n, err := humanize.ParseBytes(text)
			// The library drops commas, and would read 1,5GB as 15GB.
			return byteSize(n), err == nil && n > 0 && n <= 1<<50 && !strings.Contains(text, ",")
		}),
		mapChecked("a duration with a unit, such as 0s, 500ms, 4s or 15m", parseDelay),
		mapChecked("a duration above zero with a unit, such as 500ms, 4s, 15m or 24h", func(text string) (time.Duration, bool) {
			d, ok := parseDelay(text)
			return time.Duration(d), ok && d > 0
		}),
		mapChecked("on or off", func(text string) (toggle, bool) {
			on := slices.Contains([]string{"on", "true", "yes", "1"}, strings.ToLower(text))
			return toggle{on}, on || slices.Contains([]string{"off", "false", "no", "0"}, strings.ToLower(text))
		}),
		mapEnum[hintsMode]("on-request", "always"),
		mapEnum[logFormat]("text", "json"),
		mapChecked("one of debug, info, warn and error", func(text string) (level slog.Level, ok bool) {
			err := level.UnmarshalText([]byte(strings.Replace(strings.ToLower(text), "warning", "warn", 1)))
			return level, err == nil
		}),
		mapChecked("a host and port, such as 127.0.0.1:7447 or :7447", func(text string) (address, bool) {
			_, port, _ := net.SplitHostPort(text)
			_, err := strconv.ParseUint(port, 10, 16)
			return address(text), err == nil
		}),
		mapChecked("an IP address or a network such as 10.0.0.0/8", func(text string) (netip.Prefix, bool) {
			network, err := netip.ParsePrefix(text)
			if addr, addrErr := netip.ParseAddr(text); addrErr == nil {
				network, err = addr.Unmap().Prefix(addr.Unmap().BitLen())
			}
			return network.Masked(), err == nil
		}),
		mapChecked("the name of a header, such as X-Real-IP", func(text string) (header, bool) {
			return header(text), httpguts.ValidHeaderFieldName(text)
		}),
		mapChecked("a bare name such as perch.internal", func(text string) (hostName, bool) {
			return hostName(strings.ToLower(text)), text != "" && !strings.Contains(text, "*") && httpguts.ValidHostHeader(text)
		}),
		mapChecked("a JSON object", func(text string) (jsontext.Value, bool) {
			return jsontext.Value(text), json.Unmarshal([]byte(text), new(map[string]jsontext.Value)) == nil
		}),
		mapType(func(text string) (path, error) {
			if text == "" {
				return "", errors.New("the path is empty")
			}
			return path(text), nil
		}),
		mapType(func(text string) (*url.URL, error) { return parseURL(text, "http") }),
		mapType(func(text string) (relayURL, error) {
			u, err := parseURL(text, "ws")
			if err != nil {
				return "", err
			}
			return relayURL(u.String()), nil
		}),
		mapType(func(text string) (*nostr.KindSet, error) { // nil until set, since the default depends on the archive
			kinds := new(nostr.KindSet)
			return kinds, kinds.UnmarshalText([]byte(text))
		}),
		mapType(func(text string) (pubKey, error) {
			key, err := nostr.ReadPubKey(text)
			return pubKey(key.String()), err
		}),
	}
}

// mapType makes parse the decoder of every setting of type T.
func mapType[T any](parse func(text string) (T, error)) kong.Option {
	return kong.TypeMapper(reflect.TypeFor[T](), kong.MapperFunc(func(ctx *kong.DecodeContext, target reflect.Value) error {
		var text string
		if err := ctx.Scan.PopValueInto("value", &text); err != nil {
			return err
		}
		value, err := parse(text)
		target.Set(reflect.ValueOf(value))
		return err
	}))
}

// mapChecked is mapType for trimmed text that an error may quote. expected describes a valid value.
func mapChecked[T any](expected string, parse func(text string) (value T, ok bool)) kong.Option {
	return mapType(func(text string) (T, error) {
		value, ok := parse(strings.TrimSpace(text))
		if !ok {
			return value, fmt.Errorf("%q is not %s", text, expected)
		}
		return value, nil
	})
}

func mapEnum[T ~string](first, second T) kong.Option {
	return mapChecked(string(first+" or "+second), func(text string) (T, bool) {
		value := T(strings.ToLower(text))
		return value, value == first || value == second
	})
}

func parseDelay(text string) (delay, bool) {
	d, err := time.ParseDuration(strings.ReplaceAll(strings.ToLower(text), " ", ""))
	return delay(d), err == nil && d >= 0
}

// parseURL requires scheme or its secure form. Its error omits credentials.
func parseURL(text, scheme string) (*url.URL, error) {
	u, err := url.Parse(strings.TrimSpace(text))
	if err == nil && u.Hostname() != "" && (u.Scheme == scheme || u.Scheme == scheme+"s") {
		return u, nil
	}
	if strings.ContainsAny(text, "@?#") {
		text = archiveclient.Redact(text)
	}
	return nil, fmt.Errorf("%q is not a URL that starts with %s:// or %[2]ss://", text, scheme)
}

// secret is text that no error may quote, as kong's would if it began with a dash.
type secret string

func (s *secret) Decode(ctx *kong.DecodeContext) error {
	token := ctx.Scan.Pop()
	if *s = secret(strings.TrimSpace(token.String())); !token.IsValue() || *s == "" {
		return fmt.Errorf("needs a value; write --%s=VALUE if it starts with a dash", ctx.Value.Name)
	}
	if strings.ContainsFunc(string(*s), func(r rune) bool { return r <= ' ' || r > '~' }) {
		return errors.New("must be printable ASCII without spaces")
	}
	return nil
}

// clusterKey is all zeros when none is given.
type clusterKey [32]byte

func (k *clusterKey) Decode(ctx *kong.DecodeContext) error {
	var text secret
	if err := text.Decode(ctx); err != nil {
		return err
	}
	key, err := hex.DecodeString(string(text))
	if err != nil || len(key) != len(k) {
		return fmt.Errorf("the %d characters given are not 64 hex digits; make a key with 'openssl rand -hex 32'", len(text))
	}
	if *k = clusterKey(key); *k == (clusterKey{}) {
		return errors.New("the key is all zeros; make one with 'openssl rand -hex 32'")
	}
	return nil
}
