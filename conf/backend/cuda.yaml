name: cuda
device: auto
overlap: true
max_binding_bytes: null
# Tuned on an H100, at the 1B and 8B shapes. They fit the shared memory of every card from Ampere on.
tensor_product:
  - {when: [tokens <= 8], tokens: 8, rows: 16, depth: 256, stages: 5, warp_tokens: 8, warp_rows: 16, warps: 4}
  - {when: [tokens <= 32], tokens: 32, rows: 16, depth: 256, stages: 4, warp_tokens: 8, warp_rows: 16, warps: 4}
  - {when: [tokens <= 512, outputs < 8192], tokens: 64, rows: 64, depth: 64, stages: 4, warp_tokens: 32, warp_rows: 32, warps: 4}
  - {when: [], tokens: 128, rows: 128, depth: 64, stages: 3, warp_tokens: 64, warp_rows: 64, warps: 4}
