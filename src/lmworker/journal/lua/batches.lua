-- The keys of a batch. `tasks/batches.py` explains how one is run.
local batches_due_key = prefix .. ':batches:due'

local function batch_key(id) return prefix .. ':batch:' .. id end
local function rows_key(id) return batch_key(id) .. ':rows' end
local function window_key(id) return batch_key(id) .. ':window' end
local function job_of_row(id, row, choice) return id .. '-' .. row .. '-' .. whole(choice) end

-- Whether a row's jobs may still be sent. A row is deleted in the step that writes its output.
local function wants_row(id, row)
  return redis.call('HGET', batch_key(id), 'status') == 'in_progress'
    and redis.call('HEXISTS', rows_key(id), whole(row)) == 1
end

