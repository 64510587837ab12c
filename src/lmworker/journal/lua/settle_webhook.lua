-- Note how an attempt has gone.
--
-- Arguments:
--   name, receiver
--   attempt   its number; a failure counts only if no later attempt has begun
--   error     why it has failed; without one, the webhook has arrived
--   retry_in  when to try again; without that, it is given up
--
-- Uses: webhooks
local args = read_arguments()
local key = webhook_key(args.name)
local due = webhooks_due_key(args.receiver)

even_when_full()
if not args.error then
  redis.call('DEL', key)
  redis.call('ZREM', undelivered_key, args.name)
  redis.call('ZREM', due, args.name)
elseif tonumber(redis.call('HGET', key, 'attempts') or 0) == args.attempt then
  redis.call('HSET', key, 'last_error', args.error)
  if args.retry_in then
    redis.call('ZADD', due, 'XX', whole(now + args.retry_in), args.name)
  else
    redis.call('HSET', key, 'status', 'given_up')
    redis.call('ZREM', due, args.name)
  end
end
note_next_due(args.receiver)
