"""Job execution for concurrent clients: the job queue, caches, request limits and ZeroGPU."""
