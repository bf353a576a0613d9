name: submitit_local
workers: 2
timeout_min: 60
