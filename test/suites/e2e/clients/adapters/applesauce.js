import assert from "node:assert/strict";
import { Relay } from "applesauce-relay";
import { finalizeEvent } from "nostr-tools/pure";
import { LIBRARY_TIMEOUT_MS } from "../wait.js";

export function connect(url, secretKey) {
  const relay = new Relay(url);
  const signer = { signEvent: (template) => finalizeEvent(template, secretKey) };
  relay.challenge$.subscribe((challenge) => challenge && relay.authenticate(signer));
  return {
    async publish(event) {
      const response = await relay.publish(event);
      assert(response.ok, response.message);
    },
    async query(filter) {
      const events = [];
      await relay.request(filter, { timeout: LIBRARY_TIMEOUT_MS }).forEach((event) => events.push(event));
      return events;
    },
    subscribe: (filter, onEvent, onEose) =>
      relay.subscription(filter).subscribe((message) => (message === "EOSE" ? onEose() : onEvent(message))),
  };
}
