import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

const STEP_TIMEOUT_MS = 30_000;
const POLL_INTERVAL_MS = 5;

/** Exceeds the step timeout, so that a library's own timeout cannot conceal a missing EOSE or OK. */
export const LIBRARY_TIMEOUT_MS = 10 * STEP_TIMEOUT_MS;

/** Polls condition until it is true, and throws after the step timeout. */
export async function waitUntil(description, condition) {
  const deadline = Date.now() + STEP_TIMEOUT_MS;
  while (!condition()) {
    assert(Date.now() < deadline, `timed out waiting until ${description}`);
    await sleep(POLL_INTERVAL_MS);
  }
}

/** Returns the result of promise, and throws after the step timeout. */
export function awaitStep(description, promise) {
  const timeout = sleep(STEP_TIMEOUT_MS).then(() => assert.fail(`timed out waiting for ${description}`));
  return Promise.race([promise, timeout]);
}
