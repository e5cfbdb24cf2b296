#!lua flags=allow-oom
-- Sets tokens aside for a request in each of its quotas, if the requests before it cannot use any of them up.
-- ARGV: the front, the request, its tokens, the part of what is left that may be set aside before it, and the quotas as
-- JSON: a list of {name, limit, tokens spent as far as the front knows, seconds to keep it}.
-- Returns {'reserved'}, {'wait'} or {'used_up', the quota's place in the list from 0}.
--include base

local front, request, tokens, part, quotas = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4]), cjson.decode(ARGV[5])
if not has_lease(front) then return no_lease() end
if call('HEXISTS', K.reservations .. quotas[1][1], request) == 1 then return {'reserved'} end

local must_wait = false
for place, quota in ipairs(quotas) do
  local key, limit, spent, reserved = K.quota .. quota[1], quota[2], quota[3], 0
  local fields = call('HGETALL', key)
  for i = 1, #fields, 2 do
    if fields[i] == 'spent' then
      spent = math.max(spent, tonumber(fields[i + 1]))
    elseif has_lease(fields[i]) then
      reserved = reserved + fields[i + 1]
    else
      call('HDEL', key, fields[i])
    end
  end
  call('HSET', key, 'spent', string.format('%.0f', spent))
  call('ZADD', K.quota_ends, now() + quota[4] * 1000, quota[1])
  if spent >= limit then return {'used_up', place - 1} end
  must_wait = must_wait or reserved >= (limit - spent) * part
end
if must_wait then return {'wait'} end

for _, quota in ipairs(quotas) do
  call('HINCRBY', K.quota .. quota[1], front, tokens)
  call('HSET', K.reservations .. quota[1], request, front .. ' ' .. tokens)
end
return {'reserved'}
