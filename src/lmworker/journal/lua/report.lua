-- Keep a worker's report for a while, or with no report take it away.
local id, queue, report, keep = argument(), argument(), argument(), argument()
even_when_full()
redis.call('ZADD', workers_due_key, report == '' and 0 or whole(now + keep), id)
redis.call('HSET', workers_key, id, whole(now) .. ' ' .. report)
for _, gone in ipairs(redis.call('ZRANGEBYSCORE', workers_due_key, '-inf', whole(now))) do
  redis.call('ZREM', workers_due_key, gone)
  redis.call('HDEL', workers_key, gone)
end
redis.call('EXPIRE', workers_key, 86400)
redis.call('EXPIRE', workers_due_key, 86400)
know_queue(queue)
