package api

import (
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/perch/perch/nostr"
)

// The prefixes that stand for "#" and "&" in a URL, where those need escaping.
const (
	anyOfPrefix = "tag."
	allOfPrefix = "all."
)

// parseFilters reads the filters from a POST's body, or from any other request's URL.
func (a *API) parseFilters(c call) ([]nostr.Filter, error) {
	limits := a.node.Limits()
	if c.r.Method != http.MethodPost {
		if len(c.r.URL.RawQuery) > limits.MaxMessage {
			return nil, a.refuseTooLarge(c, http.StatusRequestURITooLong, "query")
		}
		var p *problem
		if c.body, p = convertQueryToJSON(c.r.URL.RawQuery); p != nil {
			return nil, c.reject(p)
		}
	}
	filters, err := nostr.ParseFilters(c.body, limits.Parsing())
	if err != nil {
		return nil, c.reject(newMalformed(err))
	}
	return filters, nil
}

// convertQueryToJSON rewrites a query string as JSON, so that both forms of a query go
// through one parser.
func convertQueryToJSON(query string) ([]byte, *problem) {
	parameters, err := url.ParseQuery(query)
	if err != nil {
		return nil, newInvalid(http.StatusBadRequest, "query", err.Error())
	}
	if whole, ok := parameters["filter"]; ok {
		if len(parameters) > 1 || len(whole) > 1 {
			return nil, newInvalid(http.StatusBadRequest, "filter", "holds the whole query, and must be the only parameter")
		}
		return []byte(whole[0]), nil
	}
	json := append(make([]byte, 0, len(query)+len(query)/8+64), '{')
	for i, name := range slices.Sorted(maps.Keys(parameters)) {
		if i > 0 {
			json = append(json, ',')
		}
		if json, err = appendMember(json, name, parameters[name]); err != nil {
			return nil, newInvalid(http.StatusBadRequest, fmt.Sprintf("%.64s", name), err.Error())
		}
	}
	return append(json, '}'), nil
}

func appendMember(dst []byte, name string, values []string) ([]byte, error) {
	member := name
	if tag, ok := strings.CutPrefix(name, anyOfPrefix); ok {
		member = "#" + tag
	} else if tag, ok := strings.CutPrefix(name, allOfPrefix); ok {
		member = "&" + tag
	}
	dst = append(nostr.AppendString(dst, member), ':')
	isNumber := member == "kinds" || member == "since" || member == "until" || member == "limit"
	switch {
	case member == "ids", member == "authors", member == "kinds", len(member) > 1 && (member[0] == '#' || member[0] == '&'):
		return appendList(dst, strings.Join(values, ","), isNumber) // a list may be split over repeated parameters
	case !isNumber && member != "search":
		// A misspelt condition that was ignored would match far too much.
		return nil, fmt.Errorf("is not one of ids, authors, kinds, %sNAME, %sNAME, since, until, limit, search and filter", anyOfPrefix, allOfPrefix)
	case len(values) > 1:
		return nil, fmt.Errorf("appears %d times", len(values))
	}
	return appendValue(dst, values[0], isNumber)
}

// appendList appends comma-separated values as an array.
func appendList(dst []byte, list string, isNumber bool) (_ []byte, err error) {
	if list == "" {
		return append(dst, "[]"...), nil
	}
	separator := byte('[')
	for value := range strings.SplitSeq(list, ",") {
		if dst, err = appendValue(append(dst, separator), value, isNumber); err != nil {
			return nil, err
		}
		separator = ','
	}
	return append(dst, ']'), nil
}

func appendValue(dst []byte, value string, isNumber bool) ([]byte, error) {
	if isNumber {
		n, err := strconv.ParseInt(value, 10, 64)
		if err != nil {
			return nil, fmt.Errorf("%.80q is not a whole number", value)
		}
		return strconv.AppendInt(dst, n, 10), nil
	}
	if !utf8.ValidString(value) {
		return nil, fmt.Errorf("%.80q is not UTF-8", value)
	}
	return nostr.AppendString(dst, value), nil
}
