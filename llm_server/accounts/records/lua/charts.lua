-- Adds a front's counts to an hour of the charts, once however often they are sent.
-- KEYS: the hour, the series that have been seen, the writer's last number.
-- ARGV: this write's number, the hour, the hours to keep, the most series, and JSON: {field, is a total, counts} for each.
local call = redis.call
local sums, seen, writer = KEYS[1], KEYS[2], KEYS[3]
local hour, kept_hours, most = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])

if tonumber(call('GET', writer) or 0) >= tonumber(ARGV[1]) then return end
call('SET', writer, ARGV[1], 'EX', 86400)

for _, row in ipairs(cjson.decode(ARGV[5])) do
  local field, is_total, counts = unpack(row)
  local stored = call('HGET', sums, field)
  if stored or is_total or call('HLEN', sums) < most then
    for name, before in pairs(cjson.decode(stored or '{}')) do
      local added = counts[name] or 0
      counts[name] = string.find(name, 'longest$') and math.max(before, added) or before + added
    end
    call('HSET', sums, field, cjson.encode(counts))
    if is_total and not stored then call('ZADD', seen, 'GT', hour, field) end
  end
end
call('EXPIREAT', sums, (hour + 1 + kept_hours) * 3600)
call('ZREMRANGEBYSCORE', seen, '-inf', hour - kept_hours)
call('EXPIRE', seen, kept_hours * 3600)
