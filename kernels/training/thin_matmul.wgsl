// A ThinProduct of graph/training_ops.py, on strided views that may be transposed. A workgroup takes a square of the
// result, and a thread one element of it. As tiled_matmul.wgsl does, it walks through the chunks lane by lane.
// Without `lanes`, a sum is one chain.
{% include "fragments/common.wgsl" %}

struct Place {
    start: u32,
    row_stride: u32,
    column_stride: u32,
}

// A size of NOWHERE is the number of tokens.
struct Job {
    rows: u32,
    columns: u32,
    terms: u32,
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
{% if lanes %}
const LANES = {{ lanes }}u;
const LANE_TERMS = {{ lane_terms }}u;
{% endif %}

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
fn walked(place: u32) -> u32 {
{% if lanes %}
    let lane = place / LANE_TERMS;
    return select(NOWHERE, (place % LANE_TERMS / 8u * LANES + lane) * 8u + place % 8u, lane < LANES);
{% else %}
    return place;
{% endif %}
}

fn size_of(given: u32) -> u32 {
    return select(given, batch.token_count, given == NOWHERE);
}

{% for side in ("left", "right") %}
fn read_{{ side }}(cell: vec2<u32>, shape: vec2<u32>) -> f32 {
    let is_inside = cell.x < shape.x && cell.y < shape.y;
    return select(0.0, {{ side }}[select(0u, index_in(job.{{ side }}, cell), is_inside)], is_inside);
}

{% endfor %}
{% macro read_both(first) %}
vec2(
        read_left(vec2(corner.x + left_cell.x, walked({{ first }} + left_cell.y)), vec2(rows, terms)),
        read_right(vec2(walked({{ first }} + right_cell.x), corner.y + right_cell.y), vec2(terms, job.columns)),
    );
{% endmacro %}
@compute @workgroup_size({{ tile * tile }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let rows = size_of(job.rows);
    let terms = size_of(job.terms);
    let across = (job.columns + TILE - 1u) / TILE;
    let corner = vec2(group_index(workgroup) / across, group_index(workgroup) % across) * TILE;
    let cell = vec2(thread / TILE, thread % TILE);
    let left_cell = cell_to_read(job.left, cell);
    let right_cell = cell_to_read(job.right, cell);

    var sum = zero();
{% if lanes %}
    var total = zero();
{% endif %}
    var next = {{ read_both("0u") }}
    for (var first = 0u; first < {{ "LANES * LANE_TERMS" if lanes else "terms" }}; first += TILE) {
        staged_left[left_cell.x * STRIDE + left_cell.y] = next.x;
        staged_right[right_cell.x * STRIDE + right_cell.y] = times(next.y, job.scale);
        workgroupBarrier();
        next = {{ read_both("first + TILE") }}
{% for term in range(tile) %}
        sum = mad(staged_left[cell.x * STRIDE + {{ term }}u], staged_right[{{ term }}u * STRIDE + cell.y], sum);
{% if lanes and term % 8 == 7 %}
        if (first + {{ term + 1 }}u) % LANE_TERMS == 0u {
            total = plus(total, pinned(sum));
            sum = zero();
        }
{% endif %}
{% endfor %}
        workgroupBarrier();
    }
    if corner.x + cell.x < rows && corner.y + cell.y < job.columns {
        let at = index_in(job.out, corner + cell);
        var result = pinned({{ "total" if lanes else "sum" }});
{% if addend_name %}
        result = plus({{ addend_name }}[at], result);
{% endif %}
{% if has_bias %}
        result = plus(result, bias[corner.y + cell.y]);
{% endif %}
        out[at] = result;
    }
}
