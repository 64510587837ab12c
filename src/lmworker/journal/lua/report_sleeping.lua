-- Keep for a while what one `lmworker up` says of its models that have no worker.
--
-- Arguments:
--   supervisor_id
--   models, keep   the models as JSON, and how long to believe that
--   names          the names to announce at its first report, each with its queue
--
-- Uses: names
local args = read_arguments()

even_when_full()
local reports = redis.call('HGETALL', sleeping_key)
for i = 1, #reports, 2 do
  if tonumber(string.match(reports[i + 1], '^%d+')) < now then
    redis.call('HDEL', sleeping_key, reports[i])
  end
end
local report = whole(now + args.keep) .. ' ' .. args.models
if redis.call('HSET', sleeping_key, args.supervisor_id, report) == 1 then
  for _, named in ipairs(args.names) do announce(named[1], named[2]) end
end
redis.call('EXPIRE', sleeping_key, DAY_SECONDS)
