-- Record the wish to cancel. Given retentions, it holds for a job that no worker has seen yet.
local id, keep_events, keep_result = argument(), argument(), argument()
local job = load(id)
if not job and not keep_events then return 'unknown' end
even_when_full()
if not job then
  -- A state with no record belongs to a task that is not ours, or to a job that is long over.
  if redis.call('EXISTS', state_key(id)) == 1 then return 'ended' end
  job = create(id, keep_events, keep_result)
  redis.call('HSET', record_key(id), 'unseen', 1)
  overdue_at(job, now)
end
if job.ended then return 'ended' end
redis.call('HSET', record_key(id), 'cancel', 1)
return job.held and 'held' or 'unheld'
