#!lua flags=allow-oom
-- Puts a batch of reply pieces into one front's inbox.
-- ARGV: the front, then a header and data for each piece. The front drops a piece that it has seen.

redis.call('XADD', K.inbox .. ARGV[1], 'NOMKSTREAM', '*', unpack(ARGV, 2))
