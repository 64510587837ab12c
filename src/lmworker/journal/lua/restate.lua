-- Give an ended job Celery's state again, if it has none.
local job, state = load(argument()), argument()
if job and job.ended and redis.call('EXISTS', state_key(job.id)) == 0 then
  even_when_full()
  set_celery_state(job, state)
end
