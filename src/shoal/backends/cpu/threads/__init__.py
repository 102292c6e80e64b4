"""The pool of native threads, and the jobs that it takes."""
