-- Moves stock clients' messages from kombu's lists to their tenants' lanes.
--
-- The default tenant's stay where they are. Each list counts how many at its old end are `sorted`,
-- so a message is looked at once. If an earlier release puts that count out, a message is missed
-- here, and `claim.lua` moves it instead.
--
-- Uses: lanes, index
local MOST_SORTED_AT_ONCE = 100
local MOST_BYTES_AT_ONCE = 2 ^ 18
local JOB_TASKS = {generate = true, embed = true, rerank = true}
local MOVED = 'lmworker-moved'

-- A refusal if one more job would pass the tenant's `max_waiting`, or else nil.
local function over_max_waiting(queue, tenant)
  local most = limits_of(tenant).max_waiting
  if not most then return nil end
  local count = 0
  for _, class in ipairs(CLASSES) do
    local key = lane_of(queue, class, tenant).key
    local size = depth({key})
    count = count + (tenant == DEFAULT_TENANT and math.min(size, count_of(key, 'sorted')) or size)
  end
  if count >= most then return refusal(tenant, 'max_waiting', 1000) end
end

-- Queue the message of a job that has a record and a tenant. A job that is refused goes to the text
-- queue, where a worker fails it and its chain without waiting for a slot.
local function admit(queue, message, job)
  local refused = over_budget(job.tenant) or over_max_waiting(queue, job.tenant)
  if refused then
    redis.call('HSET', record_key(job.id), 'refusal', cjson.encode(refused))
    redis.call('LPUSH', queue .. '.text', message)
  else
    push_back(lane_of_job(queue, job), message, job)
  end
  -- Such a message may wait for ever, unless it has `expires`, which only a worker reads.
  overdue_at(job, now + MONTH_SECONDS * 1000)
end

-- Move a message out of a class's list, unless it belongs there. Returns whether it has.
local function move(queue, class, message, retention)
  local envelope = envelope_of(message)
  local id = task_id_in(envelope)
  if not id then return false end
  local job = load(id)
  local tenant = job and job.tenant or tenant_in(message, envelope)
  local priority = allowed_priority(tenant, class)
  local is_new_job = not job and JOB_TASKS[string.match(envelope, '"task": ?"lmworker%.(%l+)"') or '']
    and not string.find(envelope, '"lmworker_ticket"', 1, true)
  if tenant == DEFAULT_TENANT then
    if job then return false end
    local is_refused = is_new_job and over_max_waiting(queue, tenant)
    if class_of(priority) == class and not is_refused then return false end
  end
  if is_new_job then
    job = create(id, retention)
    redis.call('HSET', record_key(id), 'queue', queue, 'unparsed', 1)
    assign(job, tenant, priority)
    admit(queue, message, job)
  else
    push_back(lane_of(queue, priority, tenant), message)
  end
  return true
end

-- Sort some of a class's new messages, oldest first. Returns whether any are left.
local function sort(queue, class, retention)
  local list = kombu_list(queue, class)
  local length = redis.call('LLEN', list)
  local sorted = count_of(list, 'sorted')
  if sorted > length then add_to_count(list, 'sorted', length - sorted) end
  if sorted >= length then return false end
  if redis.call('LINDEX', list, -1 - sorted) == BELL then
    redis.call('LREM', list, -1, BELL)
    length = length - 1
  end

  local position = sorted
  local moved = 0
  local bytes = 0
  while position < math.min(length, sorted + MOST_SORTED_AT_ONCE) and bytes < MOST_BYTES_AT_ONCE do
    position = position + 1
    local message = redis.call('LINDEX', list, -position)
    bytes = bytes + #message
    if move(queue, class, message, retention) then
      redis.call('LSET', list, -position, MOVED)
      moved = moved + 1
    else
      add_to_count(list, 'sorted', 1)
    end
  end
  -- Removing takes time in proportion to the distance from an end, so it is done once for all.
  if moved > 0 then redis.call('LREM', list, 2 * position < length and -moved or moved, MOVED) end
  if moved == length then redis.call('DEL', queue_key(list, 'counts')) end
  return position < length
end

