#!lua flags=allow-oom
-- Replaces what was set aside for a request with what it has used.
-- ARGV: the request, the tokens that it used, then the names of its quotas.
--include base

local request, used = ARGV[1], ARGV[2]
for i = 3, #ARGV do
  local key, reservation = K.quota .. ARGV[i], call('HGET', K.reservations .. ARGV[i], request)
  call('HDEL', K.reservations .. ARGV[i], request)
  if reservation and call('EXISTS', key) == 1 then
    local front, tokens = string.match(reservation, '^(%S+) (%d+)$')
    if call('HINCRBY', key, front, '-' .. tokens) <= 0 then call('HDEL', key, front) end
    call('HINCRBY', key, 'spent', used)
  end
end
