#!lua flags=allow-oom
-- Replaces what a daemon has said of its engines. An engine that another daemon still runs stays that daemon's.
-- ARGV: the daemon, its machine, then a Resident for each engine.
-- Returns {1 if its daemon is alive, Resident} for each engine that other daemons describe.
--include residents

local process, machine = ARGV[1], ARGV[2]
if not has_lease(process) then return no_lease() end

local residents, others = read_residents(machine), {}
for index = 3, #ARGV do
  local own = cjson.decode(ARGV[index])
  if not is_run_by_another(residents[own.name], process) then
    save_resident(own, process, machine)
    residents[own.name] = nil
  end
end
for name, resident in pairs(residents) do
  if resident.process == process then
    call('HDEL', K.residents, name)
  else
    others[#others + 1] = {has_lease(resident.process) and 1 or 0, cjson.encode(resident)}
  end
end
return others
