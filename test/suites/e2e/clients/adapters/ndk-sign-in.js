// NDK with its signIn policy, which does not retry a rejected write. A relay that
// requires AUTH for writes must therefore send its challenge on connection.
import { NDKRelayAuthPolicies } from "@nostr-dev-kit/ndk";
import { waitUntil } from "../wait.js";
import { connect as connectNdk } from "./ndk.js";

async function isAuthRequired(url) {
  const response = await fetch(url.replace("ws", "http"), { headers: { Accept: "application/nostr+json" } });
  return (await response.json()).limitation.auth_required;
}

export async function connect(url, secretKey) {
  let authenticated = false;
  const client = await connectNdk(url, secretKey, (ndk) => {
    ndk.relayAuthDefaultPolicy = NDKRelayAuthPolicies.signIn({ ndk });
    ndk.pool.on("relay:authed", () => (authenticated = true));
  });
  if (await isAuthRequired(url)) await waitUntil("NDK has authenticated", () => authenticated);
  return client;
}
