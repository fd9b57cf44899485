// Requests to the admin port. Paths are relative, so a proxy may mount it under a prefix.

async function request(path, seconds, options) {
  const response = await fetch(path, { ...options, signal: AbortSignal.timeout(seconds * 1000) });
  if (!response.ok) {
    const body = await response.json().catch(() => ({}));
    throw new Error(body.error ?? `HTTP ${response.status}`, { cause: response.status });
  }
  return response;
}

export const readStatus = async () => (await request("status", 5)).json();

export async function readCandidates(limit) {
  const response = await request(`candidates?limit=${limit}`, 5);
  return { best: await response.json(), total: Number(response.headers.get("X-Total-Count")) };
}

export async function act(path, body, token) {
  if (/[^!-~]/.test(token)) throw new Error("not a token", { cause: 401 });
  const headers = { "Content-Type": "application/json" };
  // Without a token the header is left to the browser, which may be logged in to a proxy.
  if (token) headers.Authorization = `Bearer ${token}`;
  return (await request(path, 60, { method: "POST", headers, body })).json();
}
