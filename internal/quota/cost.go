package quota

import "github.com/perch/perch/nostr"

const (
	// The memory that a filter and each of its values take, in its lists and in the live index.
	filterBytes = 256
	valueBytes  = 96
	// bytesPerRequest is the size of filters, 500 values, that counts as one more request and one more fetch.
	bytesPerRequest      = 500 * valueBytes
	maxConcurrentFetches = 32 // for each client
)

// EstimateBytes returns the memory that filters take while they are open.
func EstimateBytes(filters ...nostr.Filter) (bytes int) {
	for i := range filters {
		f := &filters[i]
		bytes += filterBytes + f.Values()*valueBytes + len(f.Extra)
		for _, conditions := range [][]nostr.TagValues{f.Tags, f.AllOf} {
			for _, t := range conditions {
				bytes += len(t.Name)
				for _, value := range t.Values {
					bytes += max(0, len(value)-64)
				}
			}
		}
	}
	return bytes
}

// EstimateRequests returns how many requests a read of the filters counts as.
func EstimateRequests(filters []nostr.Filter) int {
	return 1 + len(filters)/4 + EstimateBytes(filters...)/bytesPerRequest
}

// EstimateFetches returns how many fetch slots a miss of the filters takes.
func EstimateFetches(filters ...nostr.Filter) int64 {
	return int64(min(len(filters)+EstimateBytes(filters...)/bytesPerRequest, maxConcurrentFetches))
}
