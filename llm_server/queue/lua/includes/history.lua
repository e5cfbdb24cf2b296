-- Stores ended requests. Their ids rise through all the streams together, so that a reader can merge them.
--include base

-- `requests` holds {kind, JSON} for each, and `kept` says how many of each kind stay.
local function add_to_history(requests, kept, kept_seconds)
  if #requests == 0 then return end
  local last_ms, number = string.match(call('GET', K.history_last) or '0 0', '^(%d+) (%d+)$')
  local ms = math.max(wall_clock(), last_ms)
  local touched = {}
  for _, request in ipairs(requests) do
    number = number + 1
    call('XADD', K.history .. request[1], string.format('%.0f-%.0f', ms, number), '', request[2])
    touched[request[1]] = true
  end
  for kind, most in pairs(kept) do
    call('XTRIM', K.history .. kind, 'MINID', string.format('%.0f', ms - kept_seconds * 1000))
    if touched[kind] then
      call('XTRIM', K.history .. kind, 'MAXLEN', most)
      call('EXPIRE', K.history .. kind, kept_seconds)
    end
  end
  call('SET', K.history_last, string.format('%.0f %.0f', ms, number), 'EX', kept_seconds + 1)
end
