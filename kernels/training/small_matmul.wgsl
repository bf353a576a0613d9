// out = scale * left @ right, for LoRA's thin matrices, as strided views that may be transposed.
// A workgroup takes a square of the result, and a thread one element of it.
{% include "fragments/common.wgsl" %}

struct Place {
    start: u32,
    row_stride: u32,
    column_stride: u32,
}

// A size of 0 is the number of tokens.
struct Job {
    rows: u32,
    columns: u32,
    terms: u32,
    left: Place,
    right: Place,
    out: Place,
    adds: u32,
    scale: f32,
}

{{ binding() }} var<storage, read> job: Job;
{{ binding() }} var<storage, read> left: array<f32>;
{{ binding() }} var<storage, read> right: array<f32>;
{{ binding() }} var<storage, read_write> out: array<f32>;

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

{% for side in ("left", "right") %}
fn read_{{ side }}(cell: vec2<u32>, shape: vec2<u32>) -> f32 {
    return select(0.0, {{ side }}[index_in(job.{{ side }}, min(cell, shape - 1u))], all(cell < shape));
}

{% endfor %}
@compute @workgroup_size({{ tile * tile }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let given = vec3(job.rows, job.columns, job.terms);
    let sizes = select(given, vec3(batch.token_count), given == vec3(0u));
    let across = (sizes.y + TILE - 1u) / TILE;
    let corner = vec2(group_index(workgroup) / across, group_index(workgroup) % across) * TILE;
    let cell = vec2(thread / TILE, thread % TILE);
    let left_cell = cell_to_read(job.left, cell);
    let right_cell = cell_to_read(job.right, cell);

    var sum = 0.0;
    var next = vec2(read_left(vec2(corner.x, 0u) + left_cell, sizes.xz), read_right(vec2(0u, corner.y) + right_cell, sizes.zy));
    for (var after = TILE; after < sizes.z + TILE; after += TILE) {
        staged_left[left_cell.x * STRIDE + left_cell.y] = next.x;
        staged_right[right_cell.x * STRIDE + right_cell.y] = next.y;
        workgroupBarrier();
        next = vec2(read_left(vec2(corner.x, after) + left_cell, sizes.xz), read_right(vec2(after, corner.y) + right_cell, sizes.zy));
{% for term in range(tile) %}
        sum = fma(staged_left[cell.x * STRIDE + {{ term }}u], staged_right[{{ term }}u * STRIDE + cell.y], sum);
{% endfor %}
        workgroupBarrier();
    }
    if all(corner + cell < sizes.xy) {
        let at = index_in(job.out, corner + cell);
        out[at] = select(0.0, out[at], job.adds != 0u) + sum * job.scale;
    }
}
