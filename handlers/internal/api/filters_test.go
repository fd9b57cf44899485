package api

import (
	"encoding/json"
	"net/url"
	"testing"
)

func FuzzAQueryStringBecomesJSONWithNoMemberButItsOwn(f *testing.F) {
	for _, seed := range []string{"", "kinds=1,6&limit=2", `tag.t=a"],"kinds":[1`, "all.x=%0A&%23y=%ff", "since=-1&search=a,b"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, query string) {
		parameters, _ := url.ParseQuery(query)
		data, p := convertQueryToJSON(query)
		if p != nil || parameters.Has("filter") {
			return
		}
		var members map[string]any
		if err := json.Unmarshal(data, &members); err != nil || len(members) > len(parameters) {
			t.Fatalf("%q became %s: %v", query, data, err)
		}
	})
}
