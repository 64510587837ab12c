-- Fill a batch's window with its next rows, and find the rows there that need a step.
--
-- Arguments:
--   id
--   window  how many rows may be under way
--
-- Returns the time; the record; the jobs to cancel, if the batch is stopping; and for each row that
-- has no waiting or running job, its number, its text and the outcomes of its jobs.
--
-- Uses: batches
local MOST_ROWS = 256
local MOST_BYTES = 2 ^ 20
local args = read_arguments()
local id = args.id
local key = batch_key(id)
local window = window_key(id)

local status, expires, next_row, total, gone_at = unpack(
  redis.call('HMGET', key, 'status', 'expires', 'next_row', 'total', 'gone_at'))
if status ~= 'in_progress' and status ~= 'cancelling' and status ~= 'expiring' then
  return {whole(now), redis.call('HGETALL', key), {}, {}}
end
even_when_full()
if status == 'in_progress' and now > tonumber(expires) then
  status = 'expiring'
  redis.call('HSET', key, 'status', status, 'stopped', whole(now))
end

local function fill_window()
  local room = args.window - redis.call('ZCOUNT', window, '-inf', '+inf')
  local last = math.min(total + 0, next_row + room) - 1
  if last < tonumber(next_row) then return end
  for row = tonumber(next_row), last do redis.call('ZADD', window, row, whole(row)) end
  redis.call('HSET', key, 'next_row', whole(last + 1))
  redis.call('PEXPIREAT', window, gone_at)
end

local to_cancel = {}

-- How many jobs a row has, or nil if one of them is waiting or running.
local function ended_jobs(row)
  local count = 0
  local is_under_way = false
  while true do
    local job_id = job_of_row(id, row, count)
    local job_status = redis.call('HGET', record_key(job_id), 'status')
    if not job_status then return not is_under_way and count or nil end
    if job_status == 'queued' or job_status == 'running' then
      if status == 'in_progress' then return nil end
      is_under_way = true
      table.insert(to_cancel, job_id)
    end
    count = count + 1
  end
end

local found = {}
local bytes = 0

local function add(row, job_count)
  if #found >= MOST_ROWS or bytes >= MOST_BYTES then return end
  local text = redis.call('HGET', rows_key(id), row)
  local outcomes = {}
  bytes = bytes + #text
  for choice = 1, job_count do
    outcomes[choice] = redis.call('HGET', record_key(job_of_row(id, row, choice - 1)), 'outcome')
    bytes = bytes + #outcomes[choice]
  end
  table.insert(found, {tonumber(row), text, outcomes})
end

fill_window()
-- Rows that have ended go first, since a limit may keep the others from being sent.
local unsent = {}
for _, row in ipairs(redis.call('ZRANGE', window, 0, -1)) do
  local job_count = ended_jobs(row)
  if job_count == 0 then
    table.insert(unsent, row)
  elseif job_count then
    add(row, job_count)
  end
end
for _, row in ipairs(unsent) do add(row, 0) end
return {whole(now), redis.call('HGETALL', key), to_cancel, found}
