-- One step's news for all of a worker's jobs. It also renews their leases, and brings back
-- their cancellations. The reply for each is a verdict and the journal's last seq.
local lease, takeover_wait = tonumber(argument()), argument()
local keep_events, keep_result = argument(), argument()

local probe = redis.pcall('SET', prefix .. ':nothing', '', 'XX')
local full = type(probe) == 'table' and probe.err ~= nil
even_when_full()
local kept_since = tonumber(redis.call('GET', since_key) or now + 1)

local function write()
  local id, owner, mark, written = argument(), argument(), argument(), tonumber(argument())
  local heard = tonumber(argument())
  local events = arguments(argument())
  local fields = arguments(argument())
  local ending = arguments(argument())

  local job = load(id)
  if not job then
    if redis.call('EXISTS', mark_key(mark)) == 1 then return {'forgotten', 0} end
    -- After a lapse, another worker may have ended the job, and its record may since have gone.
    if now - heard > 0.8 * lease and kept_since <= heard then return {'fenced', 0} end
    hold(create(id, keep_events, keep_result), owner, lease, takeover_wait)
    return {'damaged', 0}
  end
  if job.owner ~= owner then return {'fenced', job.seq} end
  if job.ended then return {'ok', job.seq} end

  -- A lapsed lease suggests that Redis has been away, and then nobody could read.
  if job.unread and not job.held then note_reader(job) end
  local is_unread = job.unread and tonumber(job.read_by) < now
  local verdict = (job.cancel or is_unread) and 'cancel' or 'ok'
  local is_new = job.seq == 0
  if job.seq < written then
    verdict = 'damaged'
  elseif full and #events > 0 and #ending == 0 then
    verdict = 'full'
  else
    if #fields > 0 then redis.call('HSET', record_key(id), unpack(fields)) end
    for i = job.seq - written + 1, #events do append(job, events[i]) end
    if #ending > 0 then
      finish(job, unpack(ending))
      return {'ok', job.seq}
    end
  end
  if is_new or job.lease - now < 0.8 * lease then hold(job, owner, lease, takeover_wait) end
  return {verdict, job.seq}
end

local replies = {}
while cursor < #ARGV do replies[#replies + 1] = write() end
return replies
