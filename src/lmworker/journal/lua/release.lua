-- Give a job up. With its owner kept and its lease over, the next claim counts a loss.
local id, owner, is_loss = argument(), argument(), argument() == '1'
local job = load(id)
if job and job.owner == owner and not job.ended then
  even_when_full()
  redis.call('HSET', record_key(id), 'lease', 0)
  if not is_loss then redis.call('HDEL', record_key(id), 'owner', 'alone') end
end
