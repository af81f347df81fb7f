"""Run the cases of a job, in this process or in one that may crash."""
