-- Renew the messages that a worker has taken, and requeue those that nobody has renewed.
local queue, lease, sweep = argument(), argument(), argument() == '1'
if cursor < #ARGV then even_when_full() end
while cursor < #ARGV do redis.call('ZADD', due_key(queue), 'XX', whole(now + lease), argument()) end
if not sweep then return end
local due = redis.call('ZRANGEBYSCORE', due_key(queue), '-inf', whole(now), 'LIMIT', 0, 1000)
for i = #due, 1, -1 do
  local message = redis.call('HGET', taken_key(queue), due[i])
  redis.call('ZREM', due_key(queue), due[i])
  redis.call('HDEL', taken_key(queue), due[i])
  if message then redis.call('RPUSH', queue, message) end
end
