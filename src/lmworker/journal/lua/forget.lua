-- Erase a job. If a worker or a message may still bring it back, leave a mark that stops them.
local id, mark, state = argument(), argument(), argument()
local job = load(id)
if not job then return end
even_when_full()
local known = redis.call('HMGET', record_key(id), 'queue', 'unseen')
if job.owner and known[1] and not job.ended then
  redis.call('HDEL', taken_key(known[1]), job.owner)
  redis.call('ZREM', due_key(known[1]), job.owner)
end
if known[2] or not (job.ended or withdraw_ticket(id)) then
  redis.call('SET', mark_key(mark), 1, 'PX', job.keep_result)
end
if not job.ended then redis.call('PUBLISH', state_key(id), state) end
redis.call('DEL', record_key(id), events_key(id), state_key(id))
