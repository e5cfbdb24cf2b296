#!lua flags=allow-oom
-- Takes over the records' list of drained backends. Only what differs from the last list is applied, so a drain that
-- could not be saved stays in force.
-- ARGV: JSON {revision, backends: backend -> true}. The revision is text, since cjson keeps only 14 digits.
--include match

local given = cjson.decode(ARGV[1])
local known = cjson.decode(call('GET', K.drained) or '{"revision": "0", "backends": {}}')
if tonumber(given.revision) < tonumber(known.revision) then return end
call('SET', K.drained, ARGV[1])

local pools = {}
for _, id in ipairs(call('HKEYS', K.backends)) do
  if given.backends[id] ~= known.backends[id] then
    set_availability(get_backend(id), 'drained', given.backends[id])
    add_pools(pools, get_backend(id))
    tell_everyone(M.cluster)
  end
end
match(pools)
commit()
