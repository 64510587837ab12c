-- Renew the messages that a worker has taken, and requeue those that nobody has renewed.
local queue, lease, lapsed_by = argument(), argument(), argument()
if cursor < #ARGV then even_when_full() end
while cursor < #ARGV do redis.call('ZADD', due_key(queue), 'XX', whole(now + lease), argument()) end
local due = redis.call('ZRANGEBYSCORE', due_key(queue), '-inf', lapsed_by, 'LIMIT', 0, 1000)
for i = #due, 1, -1 do
  local message = redis.call('HGET', taken_key(queue), due[i])
  redis.call('ZREM', due_key(queue), due[i])
  redis.call('HDEL', taken_key(queue), due[i])
  if message then redis.call('RPUSH', queue, message) end
end
return whole(now)
