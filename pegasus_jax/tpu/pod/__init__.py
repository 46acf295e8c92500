"""Running a job on a TPU pod: what the scripts in launch/ do."""
