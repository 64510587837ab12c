-- Sends a conversation back to the worker that has its prefix cached, which is the job's **home**.
--
-- Fair shares choose the lane first, so none of this changes whose turn it is. In that lane, a worker
-- may leave the oldest job to its home for a moment, or pass it for one of its own.
--
-- Uses: slots
local LARGEST_TICKET = 2048
local record_of_ticket, find_home, note_prefix, is_for_this_worker

do -- a script may have only 200 locals at a time
  local PREFIX_SECONDS = 600
  local LOOK_AHEAD = 16
  local WAIT_FOR_A_CACHE = 200
  local WAIT_FOR_THE_EMPTIEST = 50
  local MOST_LOAD = 1.15 -- of the mean, and one job more

  local function prefix_key(queue, hash) return queue_key(queue, 'prefix:' .. hash) end

  local function worker_count(queue) return redis.call('ZCARD', beats_key(queue)) end

  -- The key of a job's record, if this is the ticket that the record names.
  function record_of_ticket(message)
    local id = message and #message <= LARGEST_TICKET and task_id_in(message)
    if id and redis.call('HGET', record_key(id), 'ticket') == message then return record_key(id) end
  end

  -- Call this for a new job. `prefixes` is `Prefixes` in prefixes.py.
  function find_home(queue, job, prefixes)
    if type(prefixes.own) ~= 'string' or worker_count(queue) < 2 then return end
    redis.call('HSET', record_key(job.id), 'prefix', prefixes.own)
    for _, hash in ipairs(prefixes.earlier) do
      local worker_id = redis.call('GET', prefix_key(queue, hash))
      if worker_id and score(beats_key(queue), worker_id) then
        redis.call('HSET', record_key(job.id), 'home', worker_id)
        return
      end
    end
  end

  -- Call this when a worker has claimed a job, and so will have its prefix.
  function note_prefix(queue, id, worker_id)
    local hash = redis.call('HGET', record_key(id), 'prefix')
    if not (hash and worker_id) then return end
    redis.call('SET', prefix_key(queue, hash), worker_id, 'EX', PREFIX_SECONDS)
    redis.call('HDEL', record_key(id), 'home', 'passed')
  end

  local function has_room(queue, worker_id)
    return (score(queue_key(queue, 'room'), worker_id) or 0) > now
  end

  local function is_overloaded(queue, worker_id)
    local mean = (redis.call('HLEN', queue_key(queue, 'slots')) + 1) / math.max(1, worker_count(queue))
    return jobs_held_by(queue, worker_id) > math.ceil(MOST_LOAD * mean)
  end

  -- Of the workers with room, the one with the fewest jobs. Equal ones take turns.
  local function emptiest(queue, asking)
    local turns = queue_key(queue, 'turns')
    local best, least, earliest = asking, jobs_held_by(queue, asking), score(turns, asking) or 0
    for _, other in ipairs(redis.call('ZRANGEBYSCORE', queue_key(queue, 'room'), whole(now), '+inf')) do
      local held, turn = jobs_held_by(queue, other), score(turns, other) or 0
      if held < least or (held == least and turn < earliest) then
        best, least, earliest = other, held, turn
      end
    end
    return best
  end

  local function note_turn(queue, worker_id)
    local turns = queue_key(queue, 'turns')
    local microseconds = clock[1] * 1000000 + clock[2]
    redis.call('ZADD', turns, whole(microseconds), worker_id)
    redis.call('ZREMRANGEBYSCORE', turns, '-inf', whole(microseconds - PREFIX_SECONDS * 1000000))
    redis.call('EXPIRE', turns, PREFIX_SECONDS)
  end

  -- How long ago a job was first left or passed. From this call on, it has been.
  local function time_passed_over(record)
    redis.call('HSETNX', record, 'passed', whole(now))
    return now - redis.call('HGET', record, 'passed')
  end

  -- Move the first job whose home is this worker to the front of a lane, unless it would pass a job
  -- that has no home, or that has been passed for too long. Returns whether there was one.
  local function bring_own_job_forward(lane, worker_id, longest_wait)
    local passed = {}
    for position = 1, LOOK_AHEAD do
      local message = redis.call('LINDEX', lane.key, -position)
      local record = record_of_ticket(message)
      if not record then return false end
      local home, since = unpack(redis.call('HMGET', record, 'home', 'passed'))
      if home == worker_id then
        for _, other in ipairs(passed) do time_passed_over(other) end
        redis.call('LREM', lane.key, -1, message)
        redis.call('RPUSH', lane.key, message)
        return true
      end
      if not home or (since and now - since >= longest_wait) then return false end
      table.insert(passed, record)
    end
    return false
  end

  -- Whether a worker with a free slot should now take the front of a lane, which this may change.
  function is_for_this_worker(lane, worker_id, longest_wait)
    local queue = lane.queue
    local record = longest_wait > 0 and worker_count(queue) > 1
      and record_of_ticket(redis.call('LINDEX', lane.key, -1))
    if not record then return true end
    local hash, home = unpack(redis.call('HMGET', record, 'prefix', 'home'))
    if not hash then return true end
    if home and (home == worker_id or has_room(queue, home)) and not is_overloaded(queue, home) then
      return home == worker_id or time_passed_over(record) >= math.min(longest_wait, WAIT_FOR_A_CACHE)
    end
    local may_choose = home and not is_overloaded(queue, worker_id)
    if may_choose and bring_own_job_forward(lane, worker_id, longest_wait) then return true end
    -- Later turns come back to whoever takes this, so it goes where it evens the load.
    local is_taken = emptiest(queue, worker_id) == worker_id
      or time_passed_over(record) >= math.min(longest_wait, WAIT_FOR_THE_EMPTIEST)
    if is_taken then note_turn(queue, worker_id) end
    return is_taken
  end
end
