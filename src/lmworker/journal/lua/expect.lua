-- Give a job a record if it has none, so that it can be settled.
local id, keep_events, keep_result = argument(), argument(), argument()
if load(id) then return end
even_when_full()
overdue_at(create(id, keep_events, keep_result), now + 60000)
