-- Ending a job.
--
-- Uses: usage, index, webhooks

-- Keep a moving average of how long a queue's answers take, for positions and for autoscalers.
local function note_duration(queue, duration)
  local key = queue_key(queue, 'duration')
  local average = tonumber(redis.call('GET', key) or duration)
  redis.call('SET', key, whole(0.9 * average + 0.1 * duration), 'EX', MONTH_SECONDS)
end

-- `ending` has the fields of `Ending` in ending.py, whose event has been appended.
-- `save_usage` must follow.
local function finish(job, ending)
  local record = record_key(job.id)
  local queue, started, keeps_request, webhook_url = unpack(
    redis.call('HMGET', record, 'queue', 'started', 'keeps_request', 'webhook_url'))
  if queue then
    redis.call('HINCRBY', queue_key(queue, 'outcomes'), ending.reason, 1)
    redis.call('EXPIRE', queue_key(queue, 'outcomes'), MONTH_SECONDS)
    if not job.counted and ending.reason ~= 'quota_exceeded' then
      count_usage(job, queue, '', {1, 0, 0, 0})
    end
    if started and ending.status == 'done' then note_duration(queue, math.max(0, now - started)) end
  end
  redis.call('HSET', record, 'status', ending.status, 'outcome', ending.outcome,
    'reason', ending.reason)
  redis.call('HDEL', record, 'ticket', 'list', 'ordinal', 'plan', 'paused_by', 'keeps_request')
  if not (keeps_request and ending.status == 'failed') then
    redis.call('HDEL', record, 'request')
  end
  local keep = math.max(job.keep_events, job.keep_result)
  redis.call('PEXPIRE', record, whole(keep))
  redis.call('PEXPIRE', events_key(job.id), job.keep_events)
  if job.tenant then look_again(job.id, job.tenant, keep + 100) end
  set_celery_state(job, ending.celery_state)
  if webhook_url and ending.is_announced then announce_job(job.id, webhook_url, job.tenant) end
end

