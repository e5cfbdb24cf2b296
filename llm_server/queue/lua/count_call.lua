#!lua flags=allow-oom
-- Holds a call that takes no slot against its rates.
-- ARGV: its windows.
-- Returns what `count_in_windows` does.
--include windows

return (count_in_windows(1))
