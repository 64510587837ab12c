-- The waiting jobs that have a webhook and are past their `expires`. Nobody polls such a job, so a
-- worker must look at it, which ends it.
--
-- Uses: webhooks
local MOST = 100
local overdue = {}
for _, id in ipairs(redis.call('ZRANGEBYSCORE', watched_key, '-inf', whole(now), 'LIMIT', 0, MOST)) do
  if redis.call('HGET', record_key(id), 'status') == 'queued' then
    table.insert(overdue, id)
  else
    redis.call('ZREM', watched_key, id)
  end
end
return overdue
