// RMSNorm of one head, computed by a workgroup.
{% set columns = head_dim %}
{% set lanes = arithmetic.lanes(head_dim) %}
{% include "fragments/norm.wgsl" %}

const HEAD_DIM = {{ head_dim }}u;

{{ binding() }} var<storage, read> x: array<f32>;

var<workgroup> lane_squares: array<f32, {{ lanes }}>;

fn inverse_head_rms(thread: u32, start: u32) -> f32 {
    for (var lane = thread; lane < {{ lanes }}u; lane += {{ threads }}u) {
        var squares = zero();
        for (var first = lane * {{ arithmetic.CHUNK }}u; first < HEAD_DIM; first += {{ lanes * arithmetic.CHUNK }}u) {
{% for place in range(arithmetic.CHUNK) %}
            let x_{{ place }} = select(0.0, x[start + min(first + {{ place }}u, HEAD_DIM - 1u)], first + {{ place }}u < HEAD_DIM);
            squares = mad(x_{{ place }}, x_{{ place }}, squares);
{% endfor %}
        }
        lane_squares[lane] = squares;
    }
    workgroupBarrier();
    var squares = lane_squares[0];
{% for lane in range(1, lanes) %}
    squares = add_on(squares, lane_squares[{{ lane }}]);
{% endfor %}
    return inverse_rms(squares);
}
