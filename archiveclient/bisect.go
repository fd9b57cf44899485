package archiveclient

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/perch/perch/cache/coverage"
	"github.com/perch/perch/nostr"
)

// bisectFilter splits f along its keys or else its kinds. It returns nil if f has at most one of each.
func bisectFilter(f *nostr.Filter) []nostr.Filter {
	switch keys := coverage.Split(f); {
	case keys.Len(f) <= 1:
		return bisectList(f, listKinds)
	case keys == coverage.Authors:
		return bisectList(f, listAuthors)
	default:
		return bisectList(f, listTags+int(keys))
	}
}

// bisectList returns two filters that together match what f does, each with half of one list,
// or nil if the list has fewer than two values. f.Tags[i] is listTags+i. f must have no ids.
func bisectList(f *nostr.Filter, list int) []nostr.Filter {
	low, high := *f, *f
	switch list {
	case listAuthors:
		low.Authors, high.Authors = bisect(f.Authors)
	case listKinds:
		low.Kinds, high.Kinds = bisect(f.Kinds)
	default:
		low.Tags, high.Tags = slices.Clone(f.Tags), slices.Clone(f.Tags)
		low.Tags[list-listTags].Values, high.Tags[list-listTags].Values = bisect(f.Tags[list-listTags].Values)
	}
	if low.Values() == f.Values() || high.Values() == f.Values() {
		return nil
	}
	return []nostr.Filter{low, high}
}

func bisect[T any](values []T) (low, high []T) {
	return slices.Clip(values[:len(values)/2]), values[len(values)/2:]
}

// readBisected reads a filter with a list that is too long for the archive. It
// emits the results of both halves as one page, which proves f itself.
func (p *pager) readBisected(ctx context.Context, f nostr.Filter, tooLong listTooLongError) error {
	list := tooLong.list
	for i, tag := range f.Tags {
		if list >= listTags && len(tag.Values) > len(f.Tags[list-listTags].Values) {
			list = listTags + i
		}
	}
	var halves []nostr.Filter
	if list != listIDs {
		halves = bisectList(&f, list)
	}
	if halves == nil {
		return errors.Join(ErrUnproved, tooLong)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	merged := p.newReply(f)
	var results [2]ResultPage
	var errs [2]error
	var readers sync.WaitGroup
	for i, half := range halves {
		readers.Go(func() { results[i], errs[i] = p.readHalf(ctx, half, cancel) })
	}
	readers.Wait()
	merged.Events, merged.err = nostr.Union(slices.Concat(results[0].Events, results[1].Events)), cmp.Or(errs[:]...)
	p.probeEvents = slices.Concat(p.probeEvents, results[0].ProbeEvents, results[1].ProbeEvents)
	p.emit(merged, merged.err == nil, max(results[0].ProvedSince, results[1].ProvedSince))
	return merged.err
}

// readHalf merges the pages of f. Unless it fails, the result has every match from its ProvedSince up.
func (p *pager) readHalf(ctx context.Context, f nostr.Filter, cancel context.CancelCauseFunc) (result ResultPage, err error) {
	for page, pageErr := range p.archive.iteratePages(ctx, p.source, f, nil) {
		result.Events, result.ProbeEvents = append(result.Events, page.Events...), append(result.ProbeEvents, page.ProbeEvents...)
		result.Hints, err = result.Hints|page.Hints, pageErr
		if page.Unconfirmed {
			p.unconfirmed.Store(true)
		}
		if nostr.SumSizes(result.Events) > p.archive.cfg.PageBytes {
			cancel(ErrResultTooLarge)
		}
	}
	result.Events, result.ProvedSince = nostr.Union(result.Events), f.Since
	switch counted := p.dropObsolete(result.Events); {
	case result.Hints.Has(nostr.Finish):
	case len(counted) == 0:
		err = cmp.Or(err, ErrUnproved)
	default:
		result.ProvedSince = counted[min(len(counted), f.Limit)-1].CreatedAt
	}
	return result, err
}
