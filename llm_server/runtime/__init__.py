"""What every process needs and no feature owns: loops, logs, pacing, memory and files."""
