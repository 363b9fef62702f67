"""Small jobs that concern Python, the machine and the job's processes."""
