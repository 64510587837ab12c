-- For each job id: 'held' if a worker is running it, 'unknown' with no record, or else 'unheld'.
local verdicts = {}
while cursor < #ARGV do
  local job = load(argument())
  if not job then
    verdicts[#verdicts + 1] = 'unknown'
  elseif job.held and not job.ended then
    verdicts[#verdicts + 1] = 'held'
  else
    verdicts[#verdicts + 1] = 'unheld'
  end
end
return verdicts
