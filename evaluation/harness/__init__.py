"""What the scripts in evaluation/ share. Each `run_` module is the program of one kind of job."""
