-- Keep a worker's report for a while, or take it away. Reports that are past their time go too,
-- and so do the ids of jobs that are past theirs.
--
-- Arguments:
--   worker_id, queue
--   model         what the worker serves
--   name          the name to announce, at its first report
--   pace          `Pace` in demand.py, as JSON
--   report, keep  the report as JSON, and how long to keep it; neither, to take it away
--
-- Returns 1 if some name's jobs have yet to follow it.
--
-- Uses: names, index
local args = read_arguments()

even_when_full()
redis.call('ZADD', workers_due_key, args.report and whole(now + args.keep) or 0, args.worker_id)
local is_first = redis.call('HSET', workers_key, args.worker_id, whole(now) .. ' ' .. (args.report or ''))
if args.name and is_first == 1 then announce(args.name, args.queue) end
if args.pace then redis.call('SET', queue_key(args.queue, 'pace'), args.pace, 'EX', MONTH_SECONDS) end
for _, gone in ipairs(redis.call('ZRANGEBYSCORE', workers_due_key, '-inf', whole(now))) do
  redis.call('ZREM', workers_due_key, gone)
  redis.call('HDEL', workers_key, gone)
end
redis.call('EXPIRE', workers_key, DAY_SECONDS)
redis.call('EXPIRE', workers_due_key, DAY_SECONDS)
if args.model then
  redis.call('HSET', prefix .. ':fleet:models', args.model, args.queue)
  redis.call('EXPIRE', prefix .. ':fleet:models', DAY_SECONDS)
end
note_queue(args.queue)
sweep_index()
return redis.call('EXISTS', moving_key)
