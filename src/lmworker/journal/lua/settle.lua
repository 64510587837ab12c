-- End a job that no worker holds, provided that it is as the caller read it.
local id, seq, event = argument(), tonumber(argument()), argument()
local ending = arguments(4)
local job = load(id)
if not job or job.ended or job.held or job.seq ~= seq then return 0 end
even_when_full()
withdraw_ticket(id)
redis.call('HDEL', record_key(id), 'owner')
append(job, event)
finish(job, unpack(ending))
return 1
