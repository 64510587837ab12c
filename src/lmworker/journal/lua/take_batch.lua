-- Take the batch that has waited longest for its next step. It is due again after a lease, which
-- only saves work: a step is right whoever else takes one meanwhile.
--
-- Arguments:
--   lease
--   last, wait  if given, the batch that the caller has had, and when that is next due
--
-- Returns its id, or nil; and the time until the next one is due, or -1 if there is no batch.
--
-- Uses: batches
local args = read_arguments()

if redis.call('EXISTS', batches_due_key) == 0 then return {false, -1} end
even_when_full()
if args.last then redis.call('ZADD', batches_due_key, 'XX', whole(now + args.wait), args.last) end
local id, due = unpack(redis.call('ZRANGE', batches_due_key, 0, 0, 'WITHSCORES'))
if tonumber(due) > now then return {false, tonumber(due) - now} end
if redis.call('EXISTS', batch_key(id)) == 0 then
  redis.call('ZREM', batches_due_key, id)
  return {false, 0}
end
redis.call('ZADD', batches_due_key, whole(now + args.lease), id)
return {id, 0}
