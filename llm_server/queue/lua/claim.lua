#!lua flags=allow-oom
-- Makes a daemon the owner of those of its backends that have none, or whose owner is silent. The jobs that run there
-- keep their slots. A backend that no daemon has wanted for a while has left every config, and is forgotten.
-- ARGV: the daemon, that while in ms, then each backend, with 1 if it may be taken from a silent owner.
-- Returns the backends that it owns.
--include backends

local daemon, forget_after_ms = ARGV[1], tonumber(ARGV[2])
if not has_lease(daemon) then return no_lease() end

local drained = cjson.decode(call('GET', K.drained) or '{"backends": {}}').backends
local is_awake = call('SISMEMBER', K.silent, daemon) == 0
local owned = {}
for index = 3, #ARGV, 2 do
  local id = ARGV[index]
  local backend = get_backend(id) or {id = id, slots = 0, down_since = now(), drained = drained[id]}
  if is_awake and (not backend.owner or (backend.silent and ARGV[index + 1] == '1')) then
    change_backend(backend, {owner = daemon, up = false, checked = false, removed = false, silent = false})
  end
  if backend.owner == daemon then owned[#owned + 1] = id end
end

for _, backend in ipairs(all_backends()) do
  if not (backend.owner or backend.removed) and backend.unowned_since + forget_after_ms < now() then
    disown(backend, true)
  end
end
return owned
