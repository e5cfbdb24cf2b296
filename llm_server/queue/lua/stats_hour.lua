#!lua flags=no-writes
-- Reads the last hour: each minute, and the clients that led in any period.
-- ARGV: how many leaders to take from each period.
-- Returns {now, {start in seconds, hash} for each minute, {client, requests, tokens} for each client}.
--include periods

local minutes = {}
for minute = oldest(MINUTE), current(MINUTE) do
  minutes[#minutes + 1] = {minute * MINUTE.seconds, call('HGETALL', K.stats_minute .. minute)}
end

local function each_ranking(visit)
  for column, measure in ipairs({'requests', 'tokens'}) do
    for period = oldest(CLIENTS), current(CLIENTS) do visit(K.stats_clients .. measure .. ':' .. period, column + 1) end
  end
end

local names, rows, seen = {}, {}, {}
each_ranking(function(key)
  for _, client in ipairs(call('ZRANGE', key, 0, ARGV[1] - 1, 'REV')) do
    if not seen[client] then
      seen[client], names[#names + 1], rows[#rows + 1] = true, client, {client, 0, 0}
    end
  end
end)
each_ranking(function(key, column)
  for index, score in ipairs(#names > 0 and call('ZMSCORE', key, unpack(names)) or {}) do
    rows[index][column] = rows[index][column] + (tonumber(score) or 0)
  end
end)
return {wall, minutes, rows}
