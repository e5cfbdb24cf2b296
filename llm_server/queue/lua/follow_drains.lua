#!lua flags=allow-oom
-- Takes over the records' list of drained backends. Only what differs from the last list is applied, so a drain that
-- could not be saved stays in force.
-- ARGV: JSON {revision, backends: backend -> true}. The revision is text, since cjson keeps only 14 digits.
--include backends

local given = cjson.decode(ARGV[1])
local known = cjson.decode(call('GET', K.drained) or '{"revision": "0", "backends": {}}')
if tonumber(given.revision) < tonumber(known.revision) then return end
call('SET', K.drained, ARGV[1])

for _, backend in ipairs(all_backends()) do
  if given.backends[backend.id] ~= known.backends[backend.id] then
    change_backend(backend, {drained = given.backends[backend.id] or false})
    tell_everyone(M.cluster)
  end
end
