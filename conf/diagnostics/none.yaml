probes: []
trace: null
finiteness_guard: false
