// What outlasts a reload. It stays in this tab, so the next person at a shared computer finds nothing.

const PREFIX = "llm-server:";
const unsaved = new Map(); // for when storage is full or forbidden

export function load(name) {
  try {
    return unsaved.get(name) ?? sessionStorage.getItem(PREFIX + name) ?? "";
  } catch {
    return "";
  }
}

// Returns whether it was stored.
export function save(name, text) {
  try {
    sessionStorage.setItem(PREFIX + name, text);
    unsaved.delete(name);
    return true;
  } catch {
    unsaved.set(name, text);
    return false;
  }
}

export const savedKey = () => load("api-key");
