#!lua flags=allow-oom
-- Charges clients for what their running jobs have generated so far.
-- ARGV: the daemon, then a job and its total cost for each.
--include lanes

for index = 2, #ARGV, 2 do
  local job = get_job(ARGV[index])
  if job and job.daemon == ARGV[1] then
    charge(job, tonumber(ARGV[index + 1]))
    save_job(job)
  end
end
commit()
