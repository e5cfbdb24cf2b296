-- Taking a backend.
--include backends

local function known_or_new(id)
  local backend = get_backend(id)
  if backend then return backend end
  local drained = cjson.decode(call('GET', K.drained) or '{"backends": {}}').backends
  return {id = id, slots = 0, down_since = now(), drained = drained[id]}
end

local function take(backend, owner)
  change_backend(backend, {owner = owner, up = false, checked = false, removed = false, silent = false, unreached = false})
end
