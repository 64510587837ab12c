-- The live workers' reports, the names of the queues that have been in use, the model names with
-- their routes, and each `lmworker up`'s list of sleeping models.
--
-- Uses: names
local reports = {}
for _, id in ipairs(redis.call('ZRANGEBYSCORE', workers_due_key, whole(now), '+inf')) do
  reports[#reports + 1] = redis.call('HGET', workers_key, id) or nil
end
local sleeping = {}
for _, report in ipairs(redis.call('HVALS', sleeping_key)) do
  local believed_until, models = string.match(report, '^(%d+) (.*)$')
  if tonumber(believed_until) > now then table.insert(sleeping, models) end
end
return {reports, redis.call('ZRANGE', queues_key, 0, -1), redis.call('HGETALL', names_key), sleeping}
