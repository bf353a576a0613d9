defaults: [paged]

name: tiered
tiering:
  hot_window: 64
  compression: {keys: int8, values: int8}
  gating: {mode: force_on, min_alu_bw_ratio: null, alu_bw_ratio: auto}
