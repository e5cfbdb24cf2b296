#!lua flags=no-writes
-- Reads what waits for some models. The first jobs of each stand for the rest.
-- ARGV: the models.
-- Returns {model, priority, jobs waiting, the available backends that would do once it is loaded} for each group.
--include backends

local SAMPLE_SIZE = 16

local groups = {}
for _, model in ipairs(state.waiting > 0 and ARGV or {}) do
  local sample = call('ZRANGE', K.waiting_for .. model, 0, SAMPLE_SIZE - 1)
  for place, id in ipairs(sample) do
    local job, suited = get_job(id), {}
    for _, backend_id in ipairs(call('HKEYS', K.backends)) do
      local backend = get_backend(backend_id)
      if is_available(backend) and fits(backend, job) then suited[#suited + 1] = backend_id end
    end
    local count = place == SAMPLE_SIZE and call('ZCARD', K.waiting_for .. model) - place + 1 or 1
    groups[#groups + 1] = {model, job.priority, count, suited}
  end
end
return groups
