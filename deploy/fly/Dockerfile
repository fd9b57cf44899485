# The build context is the repository's root.
FROM golang:1.27-bookworm AS build
ARG VERSION=dev
# The image pins its own Go, which may be a patch behind go.mod.
ENV GOTOOLCHAIN=auto
WORKDIR /src
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -ldflags "-s -w -X main.version=$VERSION" -o bin/perch ./cmd/perch

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/bin/perch /src/deploy/fly/start.sh /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/start.sh"]
CMD ["serve"]
