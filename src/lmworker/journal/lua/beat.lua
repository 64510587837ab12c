-- A worker's heartbeat. It renews the messages that the worker holds, and requeues those of workers
-- that have died or fallen silent.
--
-- Arguments:
--   worker_id    the start of this worker's tags
--   queue        the queue for jobs, whose workers watch each other
--   held         a list, each with a queue's `name`, the `tags` to renew there, and their `lease`
--   lease        this worker's lease
--   lapsed_by    requeue the messages whose leases had run out by this time
--   grace        how long a worker with no subscriber may be silent
--   seen_since   judge by subscribers only the workers that have beaten since this time
--   fingerprint  the worker's model, if it is taking jobs
--   idle_for     if it has no job, how long to believe that
--
-- Returns the time, and how many subscribers this worker's channel has: -1 if Redis won't say.
--
-- Uses: losses, slots
local MOST_LAPSED_AT_ONCE = 1000
local args = read_arguments()
local beats = beats_key(args.queue)

local function subscribers(worker_id)
  local reply = redis.pcall('PUBSUB', 'NUMSUB', prefix .. ':worker:' .. worker_id)
  return type(reply) == 'table' and tonumber(reply[2]) or -1
end

local function to_the_front(queue, message, tag)
  if queue == args.queue then
    put_back(queue, message, tag)
  else
    redis.call('RPUSH', queue, message) -- text tasks have no lanes
  end
end

-- Put taken messages at the front of their lanes, in order. One that was on trial goes first,
-- where it is likeliest to find an empty worker.
local function requeue(queue, tags)
  local on_trial = {}
  for i = #tags, 1, -1 do
    local tag = tags[i]
    local message = redis.call('HGET', queue_key(queue, 'taken'), tag)
    drop_taken(queue, tag)
    local was_put_off = redis.call('SREM', queue_key(queue, 'put-off'), tag) == 1
    local was_on_trial = false
    if message and worker_of(tag) and not was_put_off then
      message, was_on_trial = count_loss(message, tag)
    end
    if was_on_trial then
      on_trial[tag] = message
    elseif message then
      to_the_front(queue, message, tag)
    end
  end
  for tag, message in pairs(on_trial) do to_the_front(queue, message, tag) end
end

local function tags_of(worker_id, queue)
  local tags = {}
  for _, tag in ipairs(redis.call('ZRANGE', queue_key(queue, 'due'), 0, -1)) do
    if worker_of(tag) == worker_id then
      if redis.call('SISMEMBER', queue_key(queue, 'put-off'), tag) == 0 then
        table.insert(tags, tag)
      end
    end
  end
  table.sort(tags)
  return tags
end

-- A killed process's sockets close at once, so its channel has no subscriber. A busy one's stay.
local function end_leases_of_the_dead()
  local silent = redis.call('ZRANGEBYSCORE', beats, '-inf', whole(now - args.grace), 'WITHSCORES')
  for i = 1, #silent, 2 do
    local worker_id = silent[i]
    local last_beat = tonumber(silent[i + 1])
    local can_judge = last_beat >= args.seen_since or last_beat + args.lease <= args.lapsed_by
    if can_judge and subscribers(worker_id) == 0 then
      redis.call('ZREM', beats, worker_id)
      -- This is for `claim.lua`, and lasts as long as the longest lease.
      redis.call('SET', gone_key(worker_id), 1, 'EX', 3600)
      for _, held in ipairs(args.held) do requeue(held.name, tags_of(worker_id, held.name)) end
    end
  end
end

local function say_that_the_model_is_served()
  local key = queue_key(args.queue, 'model:' .. args.fingerprint)
  redis.call('SET', key, 1, 'PX', whole(args.lease))
  if args.idle_for then redis.call('SET', key .. ':idle', 1, 'PX', whole(args.idle_for)) end
end

even_when_full()
redis.call('DEL', gone_key(args.worker_id))
for _, held in ipairs(args.held) do
  for _, tag in ipairs(held.tags) do
    if redis.call('SISMEMBER', queue_key(held.name, 'put-off'), tag) == 0 then
      redis.call('ZADD', queue_key(held.name, 'due'), 'XX', whole(now + held.lease), tag)
    end
  end
end

-- A worker that has no subscription is not listed, and so is judged by its leases alone. It may
-- also be talking to a Redis that has just started, so it judges no other worker.
local own_subscribers = subscribers(args.worker_id)
if own_subscribers > 0 then
  redis.call('ZADD', beats, whole(now), args.worker_id)
  redis.call('EXPIRE', beats, DAY_SECONDS)
  end_leases_of_the_dead()
else
  redis.call('ZREM', beats, args.worker_id)
end

for _, held in ipairs(args.held) do
  local due = queue_key(held.name, 'due')
  local lapsed = {}
  for _, tag in ipairs(redis.call('ZRANGEBYSCORE', due, '-inf', whole(args.lapsed_by),
    'LIMIT', 0, MOST_LAPSED_AT_ONCE)) do
    -- A parked message has a lease only so that a worker of an earlier release would requeue it.
    if is_parked(tag) then put_off(held.name, tag, PARKED_LEASE) else table.insert(lapsed, tag) end
  end
  requeue(held.name, lapsed)
end
if args.fingerprint then say_that_the_model_is_served() end
return {whole(now), own_subscribers}
