name: wgpu
adapter: auto
encoding: direct
max_submit_gflop: 100.0
max_binding_bytes: null
max_workgroups: null
