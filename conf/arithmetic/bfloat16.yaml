name: bfloat16
