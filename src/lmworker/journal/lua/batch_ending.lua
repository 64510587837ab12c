-- Ending a batch.
--
-- Uses: batches, files, webhooks

-- The `completed` rows go to the output file, and the `failed` ones to the error file.
local FILE_NAMES = {completed = 'output', failed = 'error'}

local function publish_results(id, tenant, keep, outcome)
  local file_id, bytes, blocks, size = unpack(redis.call('HMGET', batch_key(id),
    outcome .. '_file', outcome .. '_bytes', outcome .. '_blocks', outcome .. '_size'))
  if not blocks then return end
  publish_file({id = file_id, tenant = tenant, purpose = 'batch_output', keep = keep,
    filename = id .. '_' .. FILE_NAMES[outcome] .. '.jsonl',
    bytes = tonumber(bytes), blocks = tonumber(blocks), size = tonumber(size)})
end

local function end_batch(id, status)
  local key = batch_key(id)
  local tenant, created, keep, keep_output, url = unpack(
    redis.call('HMGET', key, 'tenant', 'created', 'keep', 'keep_output', 'webhook_url'))
  redis.call('HSET', key, 'status', status, 'ended', whole(now))
  redis.call('PEXPIRE', key, keep)
  redis.call('DEL', rows_key(id), window_key(id))
  redis.call('ZREM', batches_due_key, id)
  local texts = redis.call('HSTRLEN', key, 'request') + redis.call('HSTRLEN', key, 'errors')
  take_room(tenant, id, RECORD_BYTES + texts, now + keep)
  add_to_list(tenant, 'batches', id, now + keep)
  publish_results(id, tenant, tonumber(keep_output), 'completed')
  publish_results(id, tenant, tonumber(keep_output), 'failed')
  if url then
    announce({kind = 'batch', id = id, created = created, tenant = tenant, url = url,
      outcome = status, reason = ''})
  end
end

