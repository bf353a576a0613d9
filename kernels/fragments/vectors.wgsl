// A matmul's norm gains and biases. They share a binding, since WebGPU promises only eight.
struct Vectors {
{% if has_norm %}
    gain: array<Chunk, CHUNKS>,
{% endif %}
{% if has_bias %}
    bias: array<vec2<f32>>,
{% endif %}
}

{{ binding() }} var<storage, read> vectors: Vectors;
