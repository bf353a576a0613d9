// What the row and tiled products share. Rows are finished in pairs: the host orders them so that a pair
// is what an epilogue needs together, such as a gate and its up row, or the two elements that RoPE turns.
{% include "fragments/common.wgsl" %}
{% include "fragments/matrix.wgsl" %}
{% include "fragments/input.wgsl" %}

const OUT_STRIDE = {{ out_stride }}u;
const LAST_TOKEN = {{ batch[axis] - 1 }}u;

{% include "fragments/epilogues/" ~ epilogue ~ ".wgsl" %}
{% if has_bias %}

{{ binding() }} var<storage, read> bias: array<vec2<f32>>;
{% endif %}

fn token_count() -> u32 {
    return batch.{{ "token_count" if axis == "tokens" else "output_count" }};
}

fn finish_pair(token: u32, even_row: u32, sums: vec2<f32>, scale: f32) {
    if token >= token_count() || even_row >= ROWS {
        return;
    }
    let pair = (FIRST_ROW + even_row) / 2u;
    epilogue(token, pair, {{ "fma(sums, vec2(scale), bias[pair])" if has_bias else "sums * scale" }});
}
