defaults: [none]

finiteness_guard: true
