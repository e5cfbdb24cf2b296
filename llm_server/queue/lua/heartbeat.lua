#!lua flags=allow-oom
-- Notes that a daemon is awake, marks those that are not, and elects it if the scheduler has no working leader.
-- ARGV: the daemon, the ms after which one counts as silent, a token that it wants to give up (or empty), 1 if it
-- must not be elected.
-- Returns the leader's token.
--include backends

local daemon, silent_ms, given_up = ARGV[1], tonumber(ARGV[2]), ARGV[3]
if not has_lease(daemon) then return no_lease() end

local function set_silent(owner, is_silent)
  if call(is_silent and 'SADD' or 'SREM', K.silent, owner) == 0 then return end
  for _, backend in ipairs(all_backends()) do
    if backend.owner == owner then change_backend(backend, {silent = is_silent}) end
  end
  tell_everyone(M.cluster)
end

local last_beat = tonumber(call('ZSCORE', K.heartbeats, daemon)) or 0
call('ZADD', K.heartbeats, now(), daemon)
set_silent(daemon, false)
if now() - last_beat < silent_ms then  -- or else it may be Redis that was silent
  for _, other in ipairs(call('ZRANGE', K.heartbeats, 0, now() - silent_ms, 'BYSCORE')) do set_silent(other, true) end
end

local token = call('GET', K.leader)
if ARGV[4] == '1' then return token or '' end
local holder = token and string.match(token, '^%S+')
if not token or token == given_up or call('SISMEMBER', K.silent, holder) == 1 then
  if token and holder ~= daemon then tell(holder, M.deposed, '-') end
  token = daemon .. ' ' .. call('INCR', K.terms)
  call('SET', K.leader, token)
  tell(daemon, M.elected, '-', token)
end
return token
