// How to reach this server from elsewhere: its addresses, and a command that runs as it is pasted.

import { byId, copy, patch, showMessage } from "../dom.js";
import { savedKey } from "./saved.js";

export const BASE_URL = new URL(".", location.href).href.replace(/\/$/, "");

const forShell = (text) => text.replaceAll("'", "'\\''");

const COVER = "•".repeat(12); // the key itself is never on the page, where selecting it would show it

export function showExample(model, needsKey) {
  const key = savedKey() ? COVER : needsKey && "YOUR_KEY";
  patch(
    byId("example"),
    `curl '${forShell(BASE_URL)}/v1/chat/completions' \\\n`,
    key && `  -H 'Authorization: Bearer ${key}' \\\n`,
    "  -H 'Content-Type: application/json' -d '{\n",
    model && `  "model": ${forShell(JSON.stringify(model))},\n`,
    `  "messages": [{"role": "user", "content": "Hi"}]}'`,
  );
  const missing = needsKey ? "Put your API key in place of YOUR_KEY, or enter it above to have it filled in." : "";
  showMessage(byId("example-note"), savedKey() ? "Your key is covered here, and is copied with the command." : missing);
}

byId("openai-url").textContent = `${BASE_URL}/v1`;
byId("base-url").textContent = BASE_URL;
byId("copy").addEventListener("click", () =>
  copy(byId("copy"), byId("example"), byId("example").textContent.replace(COVER, () => forShell(savedKey()))),
);
