import NDK, { NDKEvent, NDKPrivateKeySigner } from "@nostr-dev-kit/ndk";
import { LIBRARY_TIMEOUT_MS } from "../wait.js";

/** configureAuth sets the AUTH policy before NDK connects. */
export async function connect(url, secretKey, configureAuth = (ndk) => (ndk.relayAuthDefaultPolicy = async () => true)) {
  const signer = new NDKPrivateKeySigner(secretKey);
  const ndk = new NDK({ explicitRelayUrls: [url], signer, enableOutboxModel: false, autoConnectUserRelays: false });
  configureAuth(ndk);
  await ndk.connect(LIBRARY_TIMEOUT_MS);
  return {
    async signEvent(template) {
      const event = new NDKEvent(ndk, template);
      await event.sign();
      return event.rawEvent();
    },
    publish: (event) => new NDKEvent(ndk, event).publish(undefined, LIBRARY_TIMEOUT_MS),
    query: async (filter) => Array.from(await ndk.fetchEvents(filter), (event) => event.rawEvent()),
    subscribe: (filter, onEvent, onEose) =>
      ndk.subscribe(filter, { closeOnEose: false, onEvent: (event) => onEvent(event.rawEvent()), onEose }),
  };
}
