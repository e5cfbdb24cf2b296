-- Between a batch's short lines, a slot would idle while Redis is asked for the next. So its daemon is sent one ahead.
-- That job is *behind* the one that holds the slot, and inherits the slot when that has ended.
--include match

local SHORT_LINE_MS = 100

-- Whether the job that has just got the slot of `ended` is likely to be a short line too.
local function is_worth_prefetching(ended, running)
  return ended.background and now() - ended.started < SHORT_LINE_MS
    and running and running.background and running.backend == ended.backend and running.model == ended.model
end

-- Sends the job that would get the slot of `running` if it ended now, if that is background work for the same model.
local function prefetch(running)
  local backend = get_backend(running.backend)
  if state.background == 0 or backend.owner ~= running.daemon or not is_available(backend) then return end
  backend.busy = backend.busy - 1
  local head = best_in_tree(K.turns, running.pool, {backend.id})
  backend.busy = backend.busy + 1
  local job = head and get_job(head.id)
  if job and job.background and job.model == running.model then
    job.behind, running.next = running.id, job.id
    save_job(running)
    start_waiting(job, backend)
  end
end
