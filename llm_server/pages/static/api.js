const TIMEOUT_MS = 15_000;

// Paths are relative, so the pages also work under a reverse proxy's path prefix.
// A failure is an Error with the server's own message, its `status` (0 if there was no answer), `code` and `param`.
export async function call(method, path, key, body) {
  const response = await send(method, path, key, body);
  const answer = await response.json().catch(() => null);
  if (answer) return answer;
  throw failure(response.status, `The server answered ${response.status}, but not as expected.`);
}

// The same, for an answer that is not JSON.
export async function send(method, path, key, body) {
  if (key && !/^[ -~]+$/.test(key)) throw failure(401, "A key has only plain ASCII characters. Paste it again.");
  const headers = {
    "X-Requested-With": "llm-server", // another site cannot add it, so it guards what a sign-on cookie allows
    ...(key && { Authorization: `Bearer ${key}` }),
    ...(body && { "Content-Type": "application/json" }),
  };
  let response;
  try {
    response = await fetch(path, { method, headers, body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT_MS) });
  } catch {
    throw failure(0, "The server is not answering.");
  }
  if (response.ok) return response;
  const { message, code, param } = (await response.json().catch(() => null))?.error ?? {};
  throw failure(response.status, message ?? `The server answered ${response.status}.`, { code, param });
}

const failure = (status, message, more) => Object.assign(new Error(message), { status }, more);

// Runs `load` again and again while the tab is in view. Returns a function that runs it at once.
// `load` gets a function that says whether its answer is still the newest that was asked for.
export function poll(load, milliseconds) {
  let timer;
  let newest = 0;
  async function run() {
    const ticket = ++newest;
    clearTimeout(timer);
    try {
      await load(() => ticket === newest);
    } finally {
      if (ticket === newest && !document.hidden) timer = setTimeout(run, milliseconds);
    }
  }
  document.addEventListener("visibilitychange", () => document.hidden || run());
  return run;
}
