#!/bin/sh
# Builds the release archives and their checksums in dist/.
set -eu

case ${1:-} in
'' | *[!A-Za-z0-9._+-]*)
	echo "usage: $0 VERSION (letters, digits and . _ + -)" >&2
	exit 2
	;;
esac
version=$1

cd "$(dirname "$0")/.."
umask 022
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
trap 'exit 1' INT TERM

for os in linux darwin; do
	for arch in amd64 arm64; do
		name=perch_${version}_${os}_$arch
		mkdir "$stage/$name"
		cp README.md LICENSE "$stage/$name"
		CGO_ENABLED=0 GOOS=$os GOARCH=$arch go build -trimpath \
			-ldflags "-s -w -X main.version=$version" -o "$stage/$name/perch" ./cmd/perch
		# Root would otherwise unpack files that belong to the builder's user id.
		COPYFILE_DISABLE=1 tar -C "$stage" --owner=0 --group=0 --numeric-owner -czf "$stage/$name.tar.gz" "$name"
	done
done

checksums=perch_${version}_checksums.txt
sum=sha256sum
command -v $sum >/dev/null || sum='shasum -a 256' # macOS
(cd "$stage" && $sum perch_*.tar.gz >"$checksums")

mkdir -p dist
mv "$stage"/*.tar.gz "$stage/$checksums" dist
cat "dist/$checksums"
