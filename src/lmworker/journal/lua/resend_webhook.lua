-- Give a webhook that was given up another day of attempts.
--
-- Arguments:
--   name
--
-- Uses: webhooks
local name = read_arguments().name
local status, receiver = unpack(redis.call('HMGET', webhook_key(name), 'status', 'receiver'))
if status == 'given_up' then start_attempts(name, receiver) end
