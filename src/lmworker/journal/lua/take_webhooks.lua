-- Take some of a receiver's webhooks that are due. Each is due again after a lease, in case the
-- worker dies.
--
-- Arguments:
--   receiver
--   count, lease
--   overdue_by  take only those that have been due for this long
--
-- Returns the time, and for each webhook its name and its hash.
--
-- Uses: webhooks
local args = read_arguments()
local due = webhooks_due_key(args.receiver)

even_when_full()
local found = {}
for _, name in ipairs(redis.call('ZRANGEBYSCORE', due, '-inf', whole(now - args.overdue_by),
  'LIMIT', 0, args.count)) do
  if redis.call('EXISTS', webhook_key(name)) == 1 then
    redis.call('HINCRBY', webhook_key(name), 'attempts', 1)
    redis.call('ZADD', due, whole(now + args.lease), name)
    table.insert(found, {name, redis.call('HGETALL', webhook_key(name))})
  else
    redis.call('ZREM', due, name)
  end
end
note_next_due(args.receiver)
return {whole(now), found}
