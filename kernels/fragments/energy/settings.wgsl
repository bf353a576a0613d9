// tasks/energy/gpu.py writes the settings and reads the progress.
struct Settings {
    moment_rates: vec2<f32>,  // 1 - beta, for Adam's two moments
    eps: f32,
    step_size: f32,
    lowest: f32,
    highest: f32,
    threshold: f32,
    min_decrease: f32,
    stall_steps: u32,
    min_steps: u32,
    max_steps: u32,
    readback_every: u32,
    cells: u32,
    zero: u32,
}

struct Progress {
    sums: vec4<f32>,
    components: vec4<f32>,
    bias_corrections: vec2<f32>,
    evaluations: u32,
    stop: u32,
    best_step: u32,
    best_energy: f32,
    energies: array<f32>,  // those since the last read-back
}

// The Stop of tasks/energy/relaxation.py.
const RUNNING = 0u;
const CONVERGED = 1u;
const STALLED = 2u;
const MAX_STEPS = 3u;
const NOT_FINITE = 4u;

{{ binding() }} var<storage, read> settings: Settings;
