import assert from "node:assert/strict";
import { Client, Duration, Event, Filter, Keys, NostrSigner, loadWasmSync } from "@rust-nostr/nostr-sdk";
import { LIBRARY_TIMEOUT_MS } from "../wait.js";

loadWasmSync();

const createTimeout = () => Duration.fromMillis(BigInt(LIBRARY_TIMEOUT_MS));
const convertFilter = (filter) => Filter.fromJson(JSON.stringify(filter));
const parseJson = (value) => JSON.parse(value.asJson());

export async function connect(url, secretKey) {
  const client = new Client(NostrSigner.keys(Keys.parse(secretKey.toHex())));
  await client.addRelay(url);
  await client.tryConnect(createTimeout());
  return {
    async publish(event) {
      const output = await client.sendEvent(Event.fromJson(JSON.stringify(event)));
      assert.deepEqual(output.failed.map((failure) => failure.error), []);
    },
    query: async (filter) => (await client.fetchEvents(convertFilter(filter), createTimeout())).toVec().map(parseJson),
    async subscribe(filter, onEvent, onEose) {
      const id = crypto.randomUUID();
      // A handler that returns true ends the notifications.
      client.handleNotifications({
        async handleEvent(_url, subscriptionId, event) {
          if (subscriptionId === id) onEvent(parseJson(event));
          return false;
        },
        async handleMsg(_url, message) {
          const [verb, subscriptionId] = parseJson(message);
          if (verb === "EOSE" && subscriptionId === id) onEose();
          return false;
        },
      });
      await client.subscribeWithId(id, convertFilter(filter));
    },
  };
}
