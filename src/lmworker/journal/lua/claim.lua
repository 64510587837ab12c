-- Make a worker the one writer of a job, or say why it may not be.
--
-- Arguments:
--   job_id, owner, message_id, digest, marks, expires, ignore_result, has_no_body, tenant,
--   webhook_url, highest_priority
--                  see `ClaimRequest` in claims.py
--   queue          the worker's queue
--   worker         its name
--   fingerprint    its model
--   keeps_request  whether it lets a failed job keep its request
--   started_state  Celery's entry for a job that has started
--   lease, takeover_wait
--   lapsed_by      another worker's lease is over if it had run out by this time
--   retention      for the record of a stock client's job, which this script creates
--
-- Returns a verdict (see `ClaimVerdict`), the time, and the record's names and values.
--
-- Uses: sorting, affinity, webhooks, names
local args = read_arguments()
local id = args.job_id
local record = record_key(id)
local is_ticket = args.digest == ''

local slot = slot_of(args.queue, args.owner)

-- Put what the worker has parsed into the record of a stock client's job.
local function describe(job)
  job.keep_events = whole(args.retention.events)
  job.keep_result = whole(args.retention.result)
  redis.call('HSET', record, 'digest', args.digest, 'keep_events', job.keep_events,
    'keep_result', job.keep_result, 'keeps_request', 1)
  redis.call('HDEL', record, 'unparsed')
  if args.expires then redis.call('HSET', record, 'expires', whole(args.expires)) end
  if args.webhook_url then redis.call('HSET', record, 'webhook_url', args.webhook_url) end
  if args.ignore_result then
    job.quiet = true
    redis.call('HSET', record, 'quiet', 1)
  end
end

local function create_for_a_stock_client(first_seen)
  local job = create(id, args.retention)
  -- A stock client's message has no date, so its wait counts from when it was first seen.
  if first_seen then redis.call('HSET', record, 'created', first_seen) end
  describe(job)
  return job
end

-- A job of an earlier release has no tenant yet, and `sorting.lua` may have guessed wrong.
-- Returns whether the job had been refused for the wrong tenant's limit.
local function settle_the_tenant(job)
  local tenant = args.tenant or job.tenant or DEFAULT_TENANT
  if tenant == job.tenant then return false end
  assign(job, tenant, allowed_priority(tenant, slot and slot.class or tonumber(job.priority or 0)))
  return redis.call('HDEL', record, 'refusal') == 1
end

-- A stock client's bulk job gets its priority only once a worker has read it.
local function is_demoted(job)
  if not (slot and args.highest_priority and slot.class < args.highest_priority) then return false end
  assign(job, job.tenant, allowed_priority(job.tenant, args.highest_priority))
  return true
end

-- Move a message that has come through another lane to its own. Returns whether it has.
local function move_to_its_lane(job, was_wrongly_refused)
  if job.status ~= 'queued' or args.has_no_body then return false end
  local source = was_wrongly_refused and not slot and args.queue .. '.text' or args.queue
  local message = (was_wrongly_refused or is_demoted(job) or (slot and slot.tenant ~= job.tenant))
    and redis.call('HGET', queue_key(source, 'taken'), args.owner)
  if not message then
    local is_a_repeat = not slot and not is_ticket and redis.call('HEXISTS', record, 'list') == 1
    return is_a_repeat
  end
  drop_taken(source, args.owner)
  redis.call('HSET', record, 'queue', args.queue)
  admit(args.queue, message, job)
  return true
end

local function is_another_request(is_same_message)
  if is_ticket then
    -- A job that has followed its name has another ticket, in another queue.
    local moves, queue = unpack(redis.call('HMGET', record, 'moves', 'queue'))
    return moves and queue ~= args.queue
  end
  if args.has_no_body and is_same_message then return false end
  local digest, queue = unpack(redis.call('HMGET', record, 'digest', 'queue'))
  return (digest and digest ~= args.digest) or (queue and queue ~= args.queue)
end

local function has_a_live_owner(job)
  if not job.owner then return false end
  if tonumber(job.lease) <= math.min(now, args.lapsed_by or now) then return false end
  local worker_id = worker_of(job.owner)
  return not worker_id or redis.call('EXISTS', gone_key(worker_id)) == 0
end

-- Whether another model began the answer. The record notes since when that model has been down.
local function needs_another_model()
  local fingerprint = redis.call('HGET', record, 'fingerprint')
  -- The worker compares any adapter itself, once it has read its own copy.
  fingerprint = fingerprint and string.gsub(fingerprint, ' with adapter %x+$', '')
  if not fingerprint or fingerprint == args.fingerprint then return false end
  if redis.call('EXISTS', queue_key(args.queue, 'model:' .. fingerprint)) == 1 then
    redis.call('HDEL', record, 'mismatch')
  else
    redis.call('HSETNX', record, 'mismatch', whole(now))
  end
  return true
end

local function verdict()
  local first_seen = redis.call('GET', first_seen_key(args.owner))
  if first_seen then redis.call('DEL', first_seen_key(args.owner)) end
  local job = load(id)
  if not job then
    if is_ticket then return 'drop' end
    job = create_for_a_stock_client(first_seen)
  end

  local is_same_message = redis.call('HGET', record, 'message_id') == args.message_id
  if is_another_request(is_same_message) then return 'drop' end
  if job.ended then
    -- If it ended before any worker read its message, nobody knew of its webhook.
    local is_first_read = redis.call('HDEL', record, 'unseen', 'unparsed') > 0
    if is_first_read and args.webhook_url then announce_job(id, args.webhook_url, args.tenant) end
    return 'ended'
  end
  if job.owner == args.owner then return 'yours' end
  -- The owner's own message must survive the owner. A second send has no such duty.
  if has_a_live_owner(job) then return is_same_message and 'later' or 'drop' end

  if job.owner then
    free_abandoned_slots(args.queue, {job.owner})
    redis.call('HDEL', record, 'owner', 'paused_by')
  end
  if redis.call('HEXISTS', record, 'unparsed') == 1 then describe(job) end
  local was_wrongly_refused = settle_the_tenant(job)
  if follow_name(job) or move_to_its_lane(job, was_wrongly_refused) then return 'moved' end
  for _, mark in ipairs(args.marks) do
    if redis.call('EXISTS', mark_key(mark)) == 1 then redis.call('HSET', record, 'cancel', 1) end
  end
  if needs_another_model() then return 'mismatch' end

  local refused = job.status == 'queued' and over_budget(job.tenant)
  if refused then redis.call('HSETNX', record, 'refusal', cjson.encode(refused)) end
  if redis.call('HGET', record, 'paused_by') ~= args.worker then
    redis.call('HINCRBY', record, 'attempt', 1)
  end
  if not args.keeps_request then redis.call('HDEL', record, 'keeps_request') end
  redis.call('HDEL', record, 'mismatch', 'unseen')
  redis.call('HSET', record, 'status', 'running', 'queue', args.queue,
    'message_id', args.message_id)
  local name = redis.call('HGET', record, 'name')
  if name then redis.call('ZREM', followers_key(name), id) end
  note_prefix(args.queue, id, worker_of(args.owner))
  set_celery_state(job, args.started_state)
  hold(job, args.owner, args.lease, args.takeover_wait)
  return 'yours'
end

local function fields_for_a_worker()
  local all = redis.call('HGETALL', record)
  local wanted = {}
  for i = 1, #all, 2 do
    if not RESPONSE_FIELDS[all[i]] then
      table.insert(wanted, all[i])
      table.insert(wanted, all[i + 1])
    end
  end
  return wanted
end

even_when_full()
return {verdict(), whole(now), fields_for_a_worker()}
