"""Running `@activity(executor="process")` in child processes that can be killed.

The worker's `ProcessPool` starts a small `guardian`, which forks the `runner` that executes
activities, one at a time. The pool and the runner exchange the messages in `protocol`.
"""
