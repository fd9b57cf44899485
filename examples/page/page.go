// Package page embeds the example web page, which follows a hashtag with
// nothing but fetch and EventSource.
package page

import "embed"

// Files holds index.html.
//
//go:embed index.html
var Files embed.FS
