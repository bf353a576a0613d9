// A ThinProduct of graph/training_ops.py, on strided views that may be transposed. A workgroup takes a square of the
// result, and a thread one element of it. As tiled_matmul.wgsl does, it walks through the chunks lane by lane.
{% include "fragments/common.wgsl" %}

struct Place {
    start: u32,
    row_stride: u32,
    column_stride: u32,
}

// A size of NOWHERE is the number of tokens. With one lane, a sum is a chain.
struct Job {
    rows: u32,
    columns: u32,
    terms: u32,
    lanes: u32,
    left: Place,
    right: Place,
    out: Place,
    scale: f32,
}

{{ binding() }} var<storage, read> job: Job;
{{ binding() }} var<storage, read> left: array<f32>;
{{ binding() }} var<storage, read> right: array<f32>;
{{ binding() }} var<storage, read_write> out: array<f32>;
{% if addend_name == "addend" %}
{{ binding() }} var<storage, read> addend: array<f32>;
{% endif %}
{% if has_bias %}
{{ binding() }} var<storage, read> bias: array<f32>;
{% endif %}

const TILE = {{ tile }}u;
// The odd stride avoids bank conflicts.
const STRIDE = TILE + 1u;

var<workgroup> staged_left: array<f32, {{ tile * (tile + 1) }}>;
var<workgroup> staged_right: array<f32, {{ tile * (tile + 1) }}>;

fn index_in(place: Place, cell: vec2<u32>) -> u32 {
    return place.start + cell.x * place.row_stride + cell.y * place.column_stride;
}

// Neighbouring threads read neighbouring floats.
fn cell_to_read(place: Place, cell: vec2<u32>) -> vec2<u32> {
    return select(cell.yx, cell, place.column_stride == 1u);
}

// The term at that place of the walk. It is past the end if the last lane is.
fn walked(place: u32, lane_terms: u32) -> u32 {
{% if has_lanes %}
    let lane = place / lane_terms;
    return select(NOWHERE, (place % lane_terms / 8u * job.lanes + lane) * 8u + place % 8u, lane < job.lanes);
{% else %}
    return place;
{% endif %}
}

{% for side in ("left", "right") %}
fn read_{{ side }}(cell: vec2<u32>, shape: vec2<u32>) -> f32 {
    let is_inside = cell.x < shape.x && cell.y < shape.y;
    return select(0.0, {{ side }}[select(0u, index_in(job.{{ side }}, cell), is_inside)], is_inside);
}

{% endfor %}
{% macro read_both(first) %}
vec2(
        read_left(vec2(corner.x + left_cell.x, walked({{ first }} + left_cell.y, lane_terms)), sizes.xz),
        read_right(vec2(walked({{ first }} + right_cell.x, lane_terms), corner.y + right_cell.y), sizes.zy),
    );
{% endmacro %}
@compute @workgroup_size({{ tile * tile }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let given = vec3(job.rows, job.columns, job.terms);
    let sizes = select(given, vec3(batch.token_count), given == vec3(NOWHERE));
    let across = (sizes.y + TILE - 1u) / TILE;
    let corner = vec2(group_index(workgroup) / across, group_index(workgroup) % across) * TILE;
    let cell = vec2(thread / TILE, thread % TILE);
    let left_cell = cell_to_read(job.left, cell);
    let right_cell = cell_to_read(job.right, cell);
    let lane_terms = (sizes.z + 8u * job.lanes - 1u) / (8u * job.lanes) * 8u;

    var sum = zero();
{% if has_lanes %}
    var total = zero();
    var lane_end = lane_terms;
{% endif %}
    var next = {{ read_both("0u") }}
    for (var first = 0u; first < job.lanes * lane_terms; first += TILE) {
        staged_left[left_cell.x * STRIDE + left_cell.y] = next.x;
        staged_right[right_cell.x * STRIDE + right_cell.y] = times(next.y, job.scale);
        workgroupBarrier();
        next = {{ read_both("first + TILE") }}
{% for term in range(tile) %}
        sum = mad(staged_left[cell.x * STRIDE + {{ term }}u], staged_right[{{ term }}u * STRIDE + cell.y], sum);
{% if has_lanes and term % 8 == 7 %}
        if first + {{ term + 1 }}u == lane_end {
            total = plus(total, pinned(sum));
            sum = zero();
            lane_end += lane_terms;
        }
{% endif %}
{% endfor %}
        workgroupBarrier();
    }
    if corner.x + cell.x < sizes.x && corner.y + cell.y < sizes.y {
        let at = index_in(job.out, corner + cell);
        var result = pinned({{ "total" if has_lanes else "sum" }});
{% if addend_name %}
        result = plus({{ addend_name }}[at], result);
{% endif %}
{% if has_bias %}
        result = plus(result, bias[corner.y + cell.y]);
{% endif %}
        out[at] = result;
    }
}
