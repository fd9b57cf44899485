import { SimplePool, finalizeEvent } from "nostr-tools";
import { LIBRARY_TIMEOUT_MS } from "../wait.js";

export function connect(url, secretKey) {
  const pool = new SimplePool();
  const options = { onauth: async (template) => finalizeEvent(template, secretKey), maxWait: LIBRARY_TIMEOUT_MS };
  return {
    publish: (event) => Promise.all(pool.publish([url], event, options)),
    query: (filter) => pool.querySync([url], filter, options),
    subscribe: (filter, onevent, oneose) => pool.subscribe([url], filter, { ...options, onevent, oneose }),
  };
}
