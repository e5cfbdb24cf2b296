#!lua flags=allow-oom
-- Makes a process the owner of a worker that has dialled it. A worker may replace its own connection, but no other's.
-- ARGV: the process, the backend, its name, its token's name, the most workers for that token, the worker's instance.
-- Returns 'ok', 'in_use' or 'full'.
--include ownership

local holder, id, name, token, most_workers, instance = unpack(ARGV)
if not has_lease(holder) then return no_lease() end

local backend = known_or_new(id)
if backend.owner and not backend.silent and backend.instance ~= instance then return 'in_use' end
local others = 0
for _, other in ipairs(all_backends()) do
  if other.joined == token and other.owner and other.id ~= id then others = others + 1 end
end
if others >= tonumber(most_workers) then return 'full' end

if backend.owner and backend.owner ~= holder then tell(backend.owner, M.taken, '-', id) end
backend.name, backend.joined, backend.instance = name, token, instance
take(backend, holder)
return 'ok'
