// The readback has a row for each token, and comes back to the host with the step. place[0] is this op's first column.
{{ binding() }} var<storage, read> place: array<u32>;
{{ binding() }} var<storage, read_write> readback: array<f32>;

fn write_readback(token: u32, column: u32, value: f32) {
    readback[token * {{ readback_width }}u + place[0] + column] = value;
}
