# What `doppler sweep` takes for whatever a config does not say about the sweep itself.
sweep:
  grid: {}
  paired: {}
  shards: 1
  on_failure: continue
launcher: basic
sweeper: grid
