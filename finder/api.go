package finder

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"github.com/jmespath-community/go-jmespath"

	"github.com/perch/perch/internal/wait"
)

// sourceError is a failure with its own value of the label "reason" of perch_finder_api_failures_total.
type sourceError struct {
	reason string
	error
}

// getCheckpointKey changes with the expression, so that a corrected one is tried at once.
func (s sourceConfig) getCheckpointKey() string {
	sum := sha256.Sum256([]byte(s.URL + " " + s.withDefaults().Expression))
	return hex.EncodeToString(sum[:16])
}

// querySources queries, in sequence, the sources whose cooldown is over.
func (f *Finder) querySources(ctx context.Context) {
	var delay Duration
	for _, s := range f.cfg.API.Sources {
		if !s.isEnabled() || !isDue(f.persister.Checkpoints[s.getCheckpointKey()], f.now(), f.cfg.API.Cooldown) {
			continue
		}
		if !wait.For(ctx, time.Duration(delay)) {
			return
		}
		delay = f.cfg.API.RequestDelay
		f.metrics.queried.Inc()
		values, err := f.querySource(ctx, s.withDefaults())
		switch {
		case err == nil:
			f.list.add(s.getRedactedURL(), f.now().Unix(), nil, f.collectRelays(values))
			f.persister.Checkpoints[s.getCheckpointKey()] = f.now().UTC()
		case ctx.Err() == nil:
			reason := getFailureReason(err)
			f.metrics.apiFailures.WithLabelValues(reason).Inc()
			f.opts.Log.Warn("finder source failed", "source", s.getRedactedURL(), "reason", reason, "error", truncateText(err.Error()))
		}
	}
}

// collectRelays normalizes what a source lists. One source may fill half the list at most.
func (f *Finder) collectRelays(values []string) (relays []relay) {
	listed := map[string]bool{}
	for _, value := range values {
		switch r := normalizeURL(value); {
		case r.dropReason != notDropped:
			f.metrics.dropped[r.dropReason].Inc()
		case listed[r.url]:
		case len(listed) >= max(1, f.cfg.MaxCandidates/2):
			f.metrics.dropped[dropSourceQuota].Inc()
		default:
			listed[r.url] = true
			relays = append(relays, r)
		}
	}
	return relays
}

// querySource returns the strings that the expression selects from the source's response.
func (f *Finder) querySource(ctx context.Context, s sourceConfig) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(s.Timeout))
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, s.URL, nil)
	if err != nil {
		return nil, stripURL(err)
	}
	request.Header.Set("Accept", "application/json")
	request.Header.Set("User-Agent", "perch-finder")
	// An IP address or localhost is the operator's choice. Any other name
	// resolves as its owner chooses, so it needs allow_private.
	g, u := f.guard, request.URL
	if _, err := netip.ParseAddr(u.Hostname()); err == nil || s.AllowPrivate || strings.EqualFold(u.Hostname(), "localhost") {
		g.internalAddress = net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), defaultPorts[u.Scheme]))
	}
	response, err := g.newClient(s.ConnectTimeout, s.AllowInsecure).Do(request)
	if err != nil {
		return nil, stripURL(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, sourceError{"status", fmt.Errorf("unexpected status %d", response.StatusCode)}
	}
	body, err := io.ReadAll(http.MaxBytesReader(nil, response.Body, f.cfg.API.MaxResponseSize)) // counted after decompression
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, sourceError{"too_large", fmt.Errorf("response over max_response_size of %d bytes", tooLarge.Limit)}
	} else if err != nil {
		return nil, err
	}
	var document any
	if err := json.Unmarshal(body, &document, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)); err != nil {
		return nil, sourceError{"not_json", fmt.Errorf("response is not JSON: %w", err)}
	}
	result, err := recoverPanic(func() (any, error) { return jmespath.Search(s.Expression, document) })
	values := appendStrings(nil, result)
	if items, isList := result.([]any); err != nil || (len(values) == 0 && (!isList || len(items) > 0)) {
		err = cmp.Or(err, errors.New("it yields no strings"))
		return nil, sourceError{"expression", fmt.Errorf("expression does not match the response: %w", err)}
	}
	return values, nil
}

// appendStrings collects a string, or those of a list however deeply nested.
func appendStrings(dst []string, value any) []string {
	switch value := value.(type) {
	case string:
		dst = append(dst, value)
	case []any:
		for _, item := range value {
			dst = appendStrings(dst, item)
		}
	}
	return dst
}

// recoverPanic turns a panic into an error: untrusted JSON reaches the
// JMESPath interpreter, and must not be able to stop the node.
func recoverPanic(f func() (any, error)) (result any, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
	}()
	return f()
}

// stripURL strips the URL, whose query may hold a token, from an error of net/http's.
func stripURL(err error) error {
	if wrapper, ok := errors.AsType[*url.Error](err); ok {
		return wrapper.Err
	}
	return err
}

func getFailureReason(err error) string {
	if cause, ok := errors.AsType[sourceError](err); ok {
		return cause.reason
	}
	if cause, ok := errors.AsType[net.Error](err); ok && cause.Timeout() {
		return "timeout"
	}
	return "connection"
}
