#!lua flags=allow-oom
-- Makes a daemon the owner of those of its backends that have none. A backend that no daemon has wanted for a
-- while has left every config, and is forgotten.
-- ARGV: the daemon, that while in ms, then the backends.
-- Returns the backends that it owns.
--include backends

local daemon, forget_after_ms = ARGV[1], tonumber(ARGV[2])
if not has_lease(daemon) then return no_lease() end

local drained = cjson.decode(call('GET', K.drained) or '{"backends": {}}').backends
local owned = {}
for index = 3, #ARGV do
  local id = ARGV[index]
  backends[id] = get_backend(id) or {
    id = id, busy = 0, slots = 0, reserved = 0, last_new = 0, down_since = now(),
    continues = {}, pools = {}, drained = drained[id],
  }
  local backend = backends[id]
  if not backend.owner then
    backend.up, backend.checked, backend.removed = false, nil, nil
    set_availability(backend, 'owner', daemon)
  end
  if backend.owner == daemon then owned[#owned + 1] = id end
end
for _, id in ipairs(call('HKEYS', K.backends)) do
  local backend = get_backend(id)
  if not backend.owner and backend.unowned_since + forget_after_ms < now() then
    remove_backend(backend)
  end
end
commit()
return owned
