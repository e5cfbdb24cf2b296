#!lua flags=allow-oom
-- Makes a daemon the owner of those of its backends that have no working one. The jobs that run there keep their slots.
-- A configured backend that no daemon has wanted for a while has left every config, and is forgotten.
-- ARGV: the daemon, that while in ms, then each backend, with 1 if it may be taken from a silent owner, or 2 if also
-- from one that cannot reach it.
-- Returns the backends that it owns, and those that their owners cannot reach.
--include ownership

local daemon, forget_after_ms = ARGV[1], tonumber(ARGV[2])
if not has_lease(daemon) then return no_lease() end

local is_awake = call('SISMEMBER', K.silent, daemon) == 0
local owned, unreached = {}, {}
for index = 3, #ARGV, 2 do
  local backend, right = known_or_new(ARGV[index]), tonumber(ARGV[index + 1])
  local is_free = not backend.owner or (backend.silent and right >= 1) or (backend.unreached and right == 2)
  if is_awake and is_free and backend.owner ~= daemon then take(backend, daemon) end
  if backend.owner == daemon then
    owned[#owned + 1] = backend.id
  elseif backend.unreached then
    unreached[#unreached + 1] = backend.id
  end
end

for _, backend in ipairs(all_backends()) do
  if not (backend.owner or backend.removed or backend.joined) and backend.unowned_since + forget_after_ms < now() then
    disown(backend, true)
  end
end
return {owned, unreached}
