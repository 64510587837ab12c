-- A job's record without its large fields, and the text of one of its events.
local id, seq, is_reading = argument(), argument(), argument() == '1'
local job = load(id)
if is_reading and job and job.unread and not job.ended then
  even_when_full()
  note_reader(job)
end
local fields = {}
for _, name in ipairs(redis.call('HKEYS', record_key(id))) do
  if name ~= 'request' and name ~= 'plan' and name ~= 'ticket' and name ~= 'outcome' then
    fields[#fields + 1] = name
    fields[#fields + 1] = redis.call('HGET', record_key(id), name)
  end
end
local entry = seq ~= '0' and redis.call('XRANGE', events_key(id), seq .. '-0', seq .. '-0')[1]
return {whole(now), fields, redis.call('XLEN', events_key(id)), entry and entry[2][2] or ''}
