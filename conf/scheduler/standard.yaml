max_batch: auto
prefill_chunk: auto
run_ahead: 4
