-- Leave a text task's outcome where the client that asked is waiting.
local key, outcome, keep = prefix .. ':reply:' .. argument(), argument(), argument()
even_when_full()
redis.call('DEL', key)
redis.call('XADD', key, '1-0', 'event', outcome)
redis.call('PEXPIRE', key, keep)
