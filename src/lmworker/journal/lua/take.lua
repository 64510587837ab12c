-- Move the next message from a queue's lists to its taken hash. It is never in neither.
--
-- Arguments:
--   queue, lists     the queue's name, and kombu's lists with the most urgent first
--   is_text          it is a queue for text tasks, which has no lanes and runs in a full Redis
--   tag, lease       the name under which the worker holds the message, and for how long
--   most_bytes       the worker gets only the end of the body of a message that is larger
--   max_solo_losses
--   affinity_wait    how long a job may be left to the worker that has its prefix
--   retention        for the records of stock clients' jobs
--   free_slots       with none, a message is taken only if one of `pausable` should give way to it
--   lowest_class     no job of a lower class is taken
--   pausable         see `job_to_pause`
--
-- Returns nil if no message waits, or why none was taken: see `Delay` in queue.py. Otherwise it
-- returns the time, the message, the name and the values of its hash of losses, why it must not
-- run if there is a reason, and its slot.
--
-- Uses: losses, sorting, preemption, affinity
local LARGE_REQUEST = 32768
local END_OF_A_BODY = 131072
local MOST_TENANTS_AT_ONCE = 50
local LONGEST_HOLD = 30000 -- a slot that is freed, or a limit that is changed, ends a hold sooner
local ROOM_LASTS = 400 -- a worker with room looks at least every 250 ms
local args = read_arguments()
local queue = args.queue
local taken = queue_key(queue, 'taken')
local must_make_room = is_full() and not args.is_text
local worker_id = worker_of(args.tag) or args.tag
local delay

-- A request is deleted as its job ends, so in a full Redis a large one may still run.
local function may_leave(list)
  if not must_make_room then return true end
  local message = redis.call('LINDEX', list, -1)
  if not message then return false end
  local record = record_of_ticket(message)
  local size = record and redis.call('HSTRLEN', record, 'request') or #message
  if size >= LARGE_REQUEST or message == BELL then return true end
  delay = 'full'
  return false
end

local function unpark(place)
  local parked_tag = string.match(place, PLACE)
  local message = redis.call('HGET', taken, parked_tag)
  drop_taken(queue, parked_tag)
  redis.call('SREM', queue_key(queue, 'put-off'), parked_tag)
  redis.call('ZREM', queue_key(queue, 'parked'), place)
  return message or nil
end

local function job_of(message)
  local id = task_id_in(envelope_of(message))
  return id and load(id)
end

-- A list's oldest message. It is nil if there is only a bell, or the place of a job that has gone.
local function pop(list)
  local message = redis.call('RPOP', list)
  if not message then return nil end
  local first_seen = note_departure(list)
  if message == BELL then return nil end
  if string.find(message, PLACE) then return unpark(message) end
  if first_seen then
    redis.call('SET', first_seen_key(args.tag), first_seen, 'PX', whole(args.lease))
  end
  if #message <= LARGEST_TICKET then redis.call('SREM', queue_key(list, 'withdrawn'), message) end
  if args.is_text then return message end
  local job = job_of(message)
  if job and not job.ended then
    redis.call('HDEL', record_key(job.id), 'list')
  elseif count_of(list, 'ended') > 0 then
    add_to_count(list, 'ended', -1)
  end
  return message
end

local function next_text_task()
  for _, list in ipairs(args.lists) do
    local message = pop(list)
    if message then return message end
  end
end

-- A job that has been parked for too long.
local function next_overdue()
  local parked = queue_key(queue, 'parked')
  for _, place in ipairs(redis.call('ZRANGEBYSCORE', parked, '-inf', whole(now),
    'LIMIT', 0, MOST_TENANTS_AT_ONCE)) do
    local _, class, tenant = string.match(place, PLACE)
    local lane = lane_of(queue, tonumber(class), tenant)
    if is_at_max_running(queue, tenant) then
      redis.call('ZADD', parked, whole(now), place) -- it stays overdue, behind the others that are
    else
      if remove_if_near_an_end(lane.key, place) then recount(lane) end
      local message = unpark(place)
      if message then return message, {class = lane.class, tenant = tenant, is_overdue = true} end
    end
  end
end

local function starts_with_a_begun_job(lane)
  local message = redis.call('LINDEX', lane.key, -1) or ''
  local job = job_of(message)
  return string.find(message, PLACE) or (job and job.status == 'running')
end

local function readmit_held_back(class)
  local held_back = queue_key(kombu_list(queue, class), 'held-back')
  local due = redis.call('ZRANGEBYSCORE', held_back, '-inf', whole(now), 'LIMIT', 0, MOST_TENANTS_AT_ONCE)
  for _, tenant in ipairs(due) do
    redis.call('ZREM', held_back, tenant)
    join(lane_of(queue, class, tenant))
  end
end

-- What is in kombu's lists is the default tenant's only once it has been sorted.
local function has_messages(lane)
  if lane.tenant == DEFAULT_TENANT and not must_make_room then
    return count_of(lane.key, 'sorted') > 0
  end
  return redis.call('LLEN', lane.key) > 0
end

-- The lane of the tenant that goes next in a class, or nil.
local function next_lane(class)
  local own = lane_of(queue, class, DEFAULT_TENANT)
  local waiting = queue_key(own.list, 'waiting')
  if redis.call('EXISTS', own.list, waiting, queue_key(own.list, 'held-back')) == 0 then
    return nil
  end
  if not must_make_room and sort(queue, class, args.retention) then delay = 'busy' end
  if has_messages(own) then note_arrival(own, true) end
  readmit_held_back(class)
  for _ = 1, MOST_TENANTS_AT_ONCE do
    local tenant = redis.call('ZRANGE', waiting, 0, 0)[1]
    if not tenant then return nil end
    local lane = lane_of(queue, class, tenant)
    discard_withdrawn(lane.key, 'oldest')
    local too_fast = over_rate(tenant, class)
    if too_fast and starts_with_a_begun_job(lane) then too_fast = nil end
    if not has_messages(lane) then
      note_empty(lane)
      recount(lane)
    elseif too_fast or is_at_max_running(queue, tenant) then
      hold_back(lane, math.min(LONGEST_HOLD, too_fast and too_fast.wait or LONGEST_HOLD))
    else
      return lane
    end
  end
  delay = 'busy'
end

local function take_from(lane)
  local slot = {class = lane.class, tenant = lane.tenant}
  if args.free_slots == 0 then
    if must_make_room or some_worker_has_room(queue) then return nil end
    slot.pauses = job_to_pause(lane, args.pausable)
    if not slot.pauses then return nil end
  elseif not must_make_room and not is_for_this_worker(lane, worker_id, args.affinity_wait) then
    delay = 'offered'
    ring_bell(queue)
    return nil
  end
  local has_rivals = redis.call('ZRANGE', queue_key(lane.list, 'waiting'), 1, 1)[1]
  if slot.pauses or (has_rivals and is_newcomer(lane)) then slot.is_urgent = true end
  local message = pop(lane.key)
  if message then note_start(lane) else delay = 'busy' end
  recount(lane)
  if message and slot.pauses then free_slot(queue, slot.pauses) end
  return message, slot
end

local function next_job()
  if args.free_slots > 0 and not must_make_room then
    local message, slot = next_overdue()
    if message then return message, slot end
  end
  -- Every class is looked at, so that its new messages are sorted.
  local lanes = {}
  for _, class in ipairs(CLASSES) do lanes[#lanes + 1] = next_lane(class) end
  for _, lane in ipairs(lanes) do
    if lane.class <= args.lowest_class and may_leave(lane.key) then return take_from(lane) end
  end
  if not delay and redis.call('LLEN', queue) > 0 then delay = 'held_back' end
  if redis.call('EXISTS', taken) == 0 then
    free_abandoned_slots(queue, redis.call('HKEYS', queue_key(queue, 'slots')))
    redis.call('DEL', queue_key(queue, 'held')) -- earlier releases free slots without counting
  end
end

-- No job is paused while a worker has a slot to spare.
local function say_whether_there_is_room(is_so)
  local key = queue_key(queue, 'room')
  if is_so then
    redis.call('ZADD', key, whole(now + ROOM_LASTS), worker_id)
    redis.call('ZREMRANGEBYSCORE', key, '-inf', whole(now))
    redis.call('PEXPIRE', key, ROOM_LASTS)
  else
    redis.call('ZREM', key, worker_id)
  end
end

local function reason_not_to_run(message, losses)
  if #message > args.most_bytes then return 'too_large' end
  if #losses == 0 and not args.is_text then return '' end
  local id = task_id_in(envelope_of(message))
  local function record_has(field) return id and redis.call('HEXISTS', record_key(id), field) == 1 end
  if #losses > 0 and record_has('cancel') then return 'cancelled' end
  local failed_trials = 0
  for _, loss in ipairs(losses) do
    if loss == 'trial' then failed_trials = failed_trials + 1 end
  end
  if failed_trials >= args.max_solo_losses then return 'worker_lost' end
  return record_has('refusal') and 'refused' or ''
end

local message = redis.call('HGET', taken, args.tag) -- a repeat, after a reply that was lost
if not message and args.is_text then
  message = next_text_task()
elseif not message then
  if args.free_slots == 0 then say_whether_there_is_room(false) end
  local slot
  message, slot = next_job()
  if message then fill_slot(queue, args.tag, slot) end
  if args.free_slots > 0 then say_whether_there_is_room(args.free_slots > 1 or not message) end
end
if not message then return delay end
redis.call('HSET', taken, args.tag, message)
local jobs_queue = args.is_text and string.sub(queue, 1, -1 - #'.text') or queue
redis.call('SET', queue_key(jobs_queue, 'last-taken'), whole(now), 'EX', DAY_SECONDS)
redis.call('ZADD', queue_key(queue, 'due'), whole(now + args.lease), args.tag)

local losses_id = losses_id_of(message)
local losses = losses_id and redis.call('HVALS', losses_key(losses_id)) or {}
local reason = reason_not_to_run(message, losses)
-- The end of a body names the tasks that follow, such as the rest of a chain, which must fail too.
if reason ~= '' and reason ~= 'refused' then message = shorten_body(message, END_OF_A_BODY) end
if #message > args.most_bytes then message = '' end
local slot = redis.call('HGET', queue_key(queue, 'slots'), args.tag) or '{}'
return {whole(now), message, losses_id or '', losses, reason, slot}
