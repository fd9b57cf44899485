import assert from "node:assert/strict";
import { Pool, PublishStatus, Socket, defaultSocketPolicies, makeSocketPolicyAuth, publishOne, requestOne } from "@welshman/net";
import { finalizeEvent } from "nostr-tools/pure";
import { LIBRARY_TIMEOUT_MS } from "../wait.js";

export function connect(url, secretKey) {
  const authPolicy = makeSocketPolicyAuth({ sign: async (template) => finalizeEvent(template, secretKey) });
  const pool = new Pool({ makeSocket: (socketUrl) => new Socket(socketUrl, [...defaultSocketPolicies, authPolicy]) });
  const options = { relay: url, context: { pool } };
  return {
    async publish(event) {
      const result = await publishOne({ ...options, event, timeout: LIBRARY_TIMEOUT_MS });
      assert.equal(result.status, PublishStatus.Success, result.detail);
    },
    query: (filter) => requestOne({ ...options, filters: [filter], autoClose: true }),
    subscribe: (filter, onEvent, onEose) => void requestOne({ ...options, filters: [filter], onEvent, onEose }),
  };
}
