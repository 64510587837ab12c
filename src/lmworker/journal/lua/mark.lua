-- Remember revoked stamps, for the claims of jobs that carry them.
local keep = argument()
even_when_full()
while cursor < #ARGV do redis.call('SET', mark_key(argument()), 1, 'PX', keep) end
