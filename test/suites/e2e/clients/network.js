// Restricts the global WebSocket and fetch to the relays under test, and records WebSocket messages.

const MAX_LOG_LINE_LENGTH = 160;

/** Installs the restriction. Returns the message log, which grows as sockets are used. */
export function restrictNetwork(relayUrls) {
  const allowedHosts = new Set(relayUrls.map((url) => new URL(url).host));
  const messageLog = [];
  let socketCount = 0;

  function checkUrl(url) {
    if (!allowedHosts.has(new URL(url).host)) {
      console.error(`${url} is not a relay under test`);
      process.exit(1); // the libraries would catch an exception
    }
    return url;
  }

  globalThis.WebSocket = class extends WebSocket {
    #id = ++socketCount;

    constructor(url) {
      super(checkUrl(url));
      this.addEventListener("message", ({ data }) => this.#logMessage("<", data));
    }

    send(data) {
      this.#logMessage(">", data);
      super.send(data);
    }

    #logMessage(direction, data) {
      messageLog.push(`${this.#id} ${direction} ${data}`.slice(0, MAX_LOG_LINE_LENGTH));
    }
  };
  const { fetch } = globalThis;
  globalThis.fetch = (url, options) => fetch(checkUrl(url.url ?? url), { ...options, redirect: "error" });
  return messageLog;
}
