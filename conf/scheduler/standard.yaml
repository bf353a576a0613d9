max_batch: 32
prefill_chunk: 512
run_ahead: 4
