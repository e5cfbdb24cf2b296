#!lua flags=allow-oom
-- Lets a backend's owner load it, unless it or another engine is present on one of its devices.
-- ARGV: the daemon, its machine, the Resident as it will be while it loads.
-- Returns 1 if it may.
--include residents

local process, machine, own = ARGV[1], ARGV[2], cjson.decode(ARGV[3])
local backend, residents = get_backend(own.name), read_residents(machine)
if not (backend and backend.owner == process) or is_run_by_another(residents[own.name], process) then return 0 end

local wanted = {}
for _, device in ipairs(own.devices) do wanted[device] = true end
for name, resident in pairs(residents) do
  for _, device in ipairs(name ~= own.name and resident.state ~= 'stopped' and resident.devices or {}) do
    if wanted[device] then return 0 end
  end
end
save_resident(own, process, machine)
return 1
