-- Record the wish to cancel a batch. No job of it can be sent from now on.
--
-- Arguments:
--   id
--
-- Uses: batches
local id = read_arguments().id

if redis.call('HGET', batch_key(id), 'status') ~= 'in_progress' then return end
even_when_full()
redis.call('HSET', batch_key(id), 'status', 'cancelling', 'stopped', whole(now))
redis.call('ZADD', batches_due_key, whole(now), id)
