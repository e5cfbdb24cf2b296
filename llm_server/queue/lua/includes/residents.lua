-- The engines that take turns on devices, each as the daemon that runs it last described it.
--include state

local RESIDENTS_MS = 600000

-- A dead daemon's reaper needs time to stop its engine. On the same machine, lock files tell exactly when it has.
local function still_counts(resident, machine)
  if has_lease(resident.process) then return true end
  return resident.stop_ms > 0 and resident.machine ~= machine and now() < resident.seen + resident.stop_ms
end

local function read_residents(machine)
  local residents, stored = {}, call('HGETALL', K.residents)
  for index = 1, #stored, 2 do
    local resident = cjson.decode(stored[index + 1])
    if still_counts(resident, machine) then
      residents[stored[index]] = resident
    else
      call('HDEL', K.residents, stored[index])
    end
  end
  return residents
end

local function is_run_by_another(resident, process)
  return resident and resident.process ~= process and resident.stop_ms > 0
end

local function save_resident(resident, process, machine)
  resident.process, resident.machine, resident.seen = process, machine, now()
  call('HSET', K.residents, resident.name, cjson.encode(resident))
  call('PEXPIRE', K.residents, RESIDENTS_MS)
end
