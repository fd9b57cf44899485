#!/bin/sh
# Adds the settings that depend on the Machine, and runs perch without root.
set -eu

: "${FLY_APP_NAME:?is not set: this script is for a Fly Machine}"
: "${FLY_PRIVATE_IP:?is not set: this script is for a Fly Machine}"

export PERCH_PUBLIC_URL="${PERCH_PUBLIC_URL:-wss://$FLY_APP_NAME.fly.dev}"
export PERCH_ADMIN_LISTEN="${PERCH_ADMIN_LISTEN:-[$FLY_PRIVATE_IP]:7448}"
export PERCH_GOSSIP_LISTEN="${PERCH_GOSSIP_LISTEN:-[$FLY_PRIVATE_IP]:7946}"
export PERCH_JOIN="${PERCH_JOIN:-$FLY_APP_NAME.internal:7946}"
export PERCH_DATA="${PERCH_DATA:-none}"

if [ "$(id -u)" != 0 ]; then
	exec perch "$@"
fi

# Each client takes a file descriptor, and only root may raise the hard limit.
files=131072
if [ "$(ulimit -H -n)" -lt $files ]; then
	ulimit -n $files || echo "start.sh: open files stay limited to $(ulimit -H -n)" >&2
fi

nobody=65534
if [ "$PERCH_DATA" != none ]; then
	mkdir -p "$PERCH_DATA"
	chown $nobody:$nobody "$PERCH_DATA"
fi
exec setpriv --reuid $nobody --regid $nobody --clear-groups --no-new-privs --pdeathsig keep perch "$@"
