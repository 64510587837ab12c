-- Make a worker the one writer of a job, or say why it may not be.
local id, owner, queue, message_id = argument(), argument(), argument(), argument()
local digest, fingerprint, started_state = argument(), argument(), argument()
local lease, takeover_wait = argument(), argument()
local keep_events, keep_result, expires, quiet = argument(), argument(), argument(), argument()
local marks = arguments(argument())
local record = record_key(id)
local is_ticket = digest == ''

local function verdict()
  local first_seen = redis.call('GET', first_seen_key(owner))
  if first_seen then redis.call('DEL', first_seen_key(owner)) end
  local job = load(id)
  if not job then
    if is_ticket then return 'drop' end
    job = create(id, keep_events, keep_result)
    -- A stock client's message has no date, so its wait counts from when it was first seen.
    redis.call('HSET', record, 'digest', digest, 'created', first_seen or whole(now))
    if expires ~= '' then redis.call('HSET', record, 'expires', expires) end
    if quiet == '1' then
      job.quiet = quiet
      redis.call('HSET', record, 'quiet', 1)
    end
  end

  local known = redis.call('HMGET', record, 'digest', 'message_id', 'fingerprint', 'alone', 'queue')
  if not is_ticket and known[1] and known[1] ~= digest then return 'drop' end
  if not is_ticket and known[5] and known[5] ~= queue then return 'drop' end
  if job.ended then
    redis.call('HDEL', record, 'unseen')
    return 'ended'
  end
  if job.owner == owner then return 'yours' end
  -- The holder's own message must survive the holder. A second send has no such duty.
  if job.held then return known[2] == message_id and 'later' or 'drop' end

  if job.owner then
    redis.call('HINCRBY', record, 'losses', 1)
    if known[4] then redis.call('HINCRBY', record, 'solo_losses', 1) end
    redis.call('HDEL', record, 'owner', 'alone')
  end
  for _, mark in ipairs(marks) do
    if redis.call('EXISTS', mark_key(mark)) == 1 then redis.call('HSET', record, 'cancel', 1) end
  end
  if known[3] and known[3] ~= fingerprint then
    if redis.call('EXISTS', model_key(queue, known[3])) == 1 then
      redis.call('HDEL', record, 'mismatch')
    else
      redis.call('HSETNX', record, 'mismatch', whole(now))
    end
    return 'mismatch'
  end

  redis.call('HINCRBY', record, 'attempt', 1)
  redis.call('HDEL', record, 'mismatch', 'unseen')
  redis.call('HSET', record, 'status', 'running', 'queue', queue, 'message_id', message_id)
  set_celery_state(job, started_state)
  hold(job, owner, lease, takeover_wait)
  return 'yours'
end

even_when_full()
return {verdict(), whole(now), redis.call('HGETALL', record)}
