// Usage: node scenario.js ADAPTER SENDER_SECRET_HEX RECIPIENT_SECRET_HEX RELAY_URL...
//
// Publishes, queries, subscribes and reads DMs at each relay with one client library.
// adapters/ADAPTER.js exports connect(url, secretKey), which opens a new connection that
// authenticates by the library's own mechanism, and returns:
//
//   signEvent(template)                 optional; the default is nostr-tools' finalizeEvent
//   publish(event)                      rejects unless the relay accepts the event
//   query(filter)                       resolves to the stored events
//   subscribe(filter, onEvent, onEose)
import assert from "node:assert/strict";
import { unwrapEvent, wrapEvent } from "nostr-tools/nip17";
import { finalizeEvent, getPublicKey } from "nostr-tools/pure";
import { restrictNetwork } from "./network.js";
import { awaitStep, waitUntil } from "./wait.js";

const ESCAPED_CONTENT = '\u0001\u2028<&😀\n"\\';

const [adapterName, senderHex, recipientHex, ...relayUrls] = process.argv.slice(2);
const senderKey = Uint8Array.fromHex(senderHex);
const recipientKey = Uint8Array.fromHex(recipientHex);
const noteFilter = { kinds: [1], authors: [getPublicKey(senderKey)], limit: 50 };
const inboxFilter = { kinds: [1059], "#p": [getPublicKey(recipientKey)] };

// Some libraries read the global WebSocket on import.
const messageLog = restrictNetwork(relayUrls);
const { connect } = await import(`./adapters/${adapterName}.js`);

const getContents = (events) => events.map((event) => event.content);
const decryptMessages = (giftWraps) => getContents(giftWraps.map((event) => unwrapEvent(event, recipientKey)));

async function publishNoteAndMessage(client, content) {
  const template = { kind: 1, created_at: Math.floor(Date.now() / 1000), tags: [], content };
  const note = (await client.signEvent?.(template)) ?? finalizeEvent(template, senderKey);
  await awaitStep("the note's OK", client.publish(note));
  const giftWrap = wrapEvent(senderKey, { publicKey: getPublicKey(recipientKey) }, content);
  await awaitStep("the gift wrap's OK", client.publish(giftWrap));
}

async function queryOnNewConnection(url, secretKey, filter) {
  const client = await connect(url, secretKey);
  return awaitStep(`the result of ${JSON.stringify(filter)}`, client.query(filter));
}

async function openSubscription(client, filter) {
  const events = [];
  let eoseReceived = false;
  await client.subscribe(filter, (event) => events.push(event), () => (eoseReceived = true));
  await waitUntil(`EOSE arrives for ${JSON.stringify(filter)}`, () => eoseReceived);
  return events;
}

async function runScenario(url) {
  const sender = await connect(url, senderKey);
  await publishNoteAndMessage(sender, ESCAPED_CONTENT);
  assert.deepEqual(getContents(await queryOnNewConnection(url, recipientKey, noteFilter)), [ESCAPED_CONTENT]);
  assert.deepEqual(decryptMessages(await queryOnNewConnection(url, recipientKey, inboxFilter)), [ESCAPED_CONTENT]);

  const recipient = await connect(url, recipientKey);
  const notes = await openSubscription(recipient, noteFilter);
  const giftWraps = await openSubscription(recipient, inboxFilter);
  await publishNoteAndMessage(sender, "live");
  await waitUntil("both live events arrive", () => notes.length >= 2 && giftWraps.length >= 2);
  assert.deepEqual(getContents(notes), [ESCAPED_CONTENT, "live"]);
  assert.deepEqual(decryptMessages(giftWraps), [ESCAPED_CONTENT, "live"]);

  assert.deepEqual(await queryOnNewConnection(url, senderKey, inboxFilter), []);
}

for (const url of relayUrls) {
  messageLog.length = 0;
  try {
    await runScenario(url);
    console.log(`passed ${url}`);
  } catch (error) {
    // Only the stack and the causes are printed: NDK's errors reference the whole client.
    console.error(`failed ${url}:`, error.stack ?? error, ...Array.from(error.errors?.values() ?? [], String));
    console.error(messageLog.join("\n"));
    process.exitCode = 1;
  }
}
process.exit(); // the libraries leave timers running
