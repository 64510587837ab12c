-- Make a file of the blocks that `stage.lua` has stored.
--
-- Arguments: see `publish_file`.
--
-- Returns 1, or 0 if Redis has lost some of the blocks.
--
-- Uses: files
local file = read_arguments()

if redis.call('HLEN', blocks_key(file.id)) ~= file.blocks then return 0 end
even_when_full()
publish_file(file)
return 1
