// Calls to the admin API, with the admin key or else with the cookie of an admin who has signed in.

import { call, send } from "../api.js";

const KEY_ITEM = "llm-server:admin-key";

export const savedKey = () => sessionStorage.getItem(KEY_ITEM);
export const saveKey = (key) => sessionStorage.setItem(KEY_ITEM, key);
export const forgetKey = () => sessionStorage.removeItem(KEY_ITEM);

const asAdmin = (request) => async (method, path, body) => {
  try {
    return await request(method, `admin/api/${path}`, savedKey(), body);
  } catch (error) {
    if (error.status === 401) dispatchEvent(new Event("signed-out"));
    throw error;
  }
};

// Whom the page is signed in as. A group's own admin has `groups`, and sees only those.
export const actor = { id: null, groups: null };

export const admin = asAdmin(call);
export const adminFile = asAdmin(send);

// Has the section in view read its data again.
export const refresh = () => dispatchEvent(new Event("refresh"));

export const change = (method, path, body) => admin(method, path, body).finally(refresh);
