# /etc/perch/perch.yaml: an edge behind Caddy or nginx, in front of a relay on this machine.
# `systemctl reload perch` reads it again.

# What clients dial and sign for.
public-url: wss://relay.example.com
listen: 127.0.0.1:7447
trusted-proxy: [127.0.0.1]
data: /var/lib/perch

# Without the settings below, perch is a standalone relay.
archive: [ws://127.0.0.1:7777]
# What the archive expects in AUTH: strfry's relay.auth.serviceUrl.
archive-auth-url: [wss://relay.example.com]
# Where the archive's web pages are.
proxy-http: http://127.0.0.1:7777
# If the archive's policy looks at addresses: strfry's relay.realIpHeader.
#forward-client-ip: X-Real-IP
