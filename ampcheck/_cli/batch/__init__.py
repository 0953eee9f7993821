"""`ampcheck compare --batch`.

The command hands each candidate to a job. A job keeps a judge, a process with one problem and its
reference's runs. The judge compares as a single command does, in a new worker for each candidate.
"""
