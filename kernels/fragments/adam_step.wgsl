// As backends/training.py describes it.
struct AdamStep {
    gradient_scale: f32,
    max_norm: f32,
    mean_rate: f32,
    square_rate: f32,
    root_scale: f32,
    eps: f32,
    kept: f32,
    step_size: f32,
}

{{ binding() }} var<storage, read> step: AdamStep;

const PARAMETERS = {{ count }}u;
const THREADS = {{ threads }}u;
