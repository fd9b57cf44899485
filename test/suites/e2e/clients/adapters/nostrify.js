import { NRelay1, NSecSigner } from "@nostrify/nostrify";
import { makeAuthEvent } from "nostr-tools/nip42";

export function connect(url, secretKey) {
  const signer = new NSecSigner(secretKey);
  const relay = new NRelay1(url, { auth: (challenge) => signer.signEvent(makeAuthEvent(url, challenge)) });
  return {
    signEvent: (template) => signer.signEvent(template),
    publish: (event) => relay.event(event),
    query: (filter) => relay.query([filter]),
    subscribe(filter, onEvent, onEose) {
      void (async () => {
        for await (const [verb, , event] of relay.req([filter])) {
          if (verb === "EVENT") onEvent(event);
          if (verb === "EOSE") onEose();
        }
      })();
    },
  };
}
