// The section and its filters live in the address, as in #keys?search=ann, so a view can be bookmarked or sent.

export function readAddress() {
  const [, name, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  return { name, params: Object.fromEntries(new URLSearchParams(query)) };
}

// Empty values are left out.
export function queryOf(params) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value)));
  return query && `?${query}`;
}

export const addressOf = (name, params = {}) => `#${name}${queryOf(params)}`;

// The present address with some filters changed.
export function addressWith(changes) {
  const { name, params } = readAddress();
  return addressOf(name, { ...params, ...changes });
}

// It adds no step for the Back button.
export const changeFilters = (changes) => location.replace(addressWith(changes));

// For a filter that takes globs.
export const exactly = (name) => name.replace(/[[*?]/g, "[$&]");
