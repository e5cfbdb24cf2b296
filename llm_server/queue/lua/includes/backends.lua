-- A backend's record holds what the scripts read. Its listing and its notes only pass through them.
--include base

local function get_backend(id)
  local stored = call('HGET', K.backends, id)
  return stored and cjson.decode(stored)
end

local function all_backends()
  local backends = call('HVALS', K.backends)
  for index, stored in ipairs(backends) do backends[index] = cjson.decode(stored) end
  return backends
end

local function is_available(backend)
  return backend.owner and backend.up and not backend.drained
end

local function busy_slots(id)
  return tonumber(call('HGET', K.busy, id)) or 0
end

-- As `cluster.read_backend` takes it.
local function describe(backend)
  local listing, notes = call('HGET', K.listings, backend.id), call('HGET', K.backend_notes, backend.id)
  return table.concat({busy_slots(backend.id), cjson.encode(backend), listing or '{}', notes or '{}'}, '\n')
end

-- Applies `changes` (false removes a field), and tells the leader. A removed backend stays until its last job ends.
local function change_backend(backend, changes)
  local was_available = is_available(backend)
  for field, value in pairs(changes) do backend[field] = value or nil end
  if was_available and not is_available(backend) then backend.down_since = now() end
  if backend.removed then call('HDEL', K.listings, backend.id) end
  tell_leader(M.backend, '-', describe(backend))
  if backend.removed and busy_slots(backend.id) == 0 then
    call('HDEL', K.backends, backend.id)
    call('HDEL', K.backend_notes, backend.id)
  else
    call('HSET', K.backends, backend.id, cjson.encode(backend))
  end
end

local function disown(backend, has_left)
  change_backend(backend, {owner = false, silent = false, unowned_since = now(), removed = has_left})
end
