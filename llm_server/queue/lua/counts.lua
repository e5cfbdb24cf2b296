#!lua flags=no-writes
-- Counts the live processes, and the jobs that wait for each model.
-- Returns {processes, {model, jobs waiting} for each model that a backend lists}.
--include base

local waiting, seen = {}, {}
for _, backend in ipairs(call('HVALS', K.backends)) do
  for model in pairs(cjson.decode(backend).contexts) do
    if not seen[model] then
      local count = 0
      for _, size in ipairs(call('HVALS', K.lanes .. model)) do count = count + size end
      seen[model], waiting[#waiting + 1] = true, {model, count}
    end
  end
end
return {call('ZRANGE', K.leases, now(), '+inf', 'BYSCORE'), waiting}
