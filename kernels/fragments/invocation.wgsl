// Every kernel numbers its workgroups along one axis. The host folds that axis when it is too long for the
// device, which leaves spare workgroups at the end, so every kernel checks its bounds.
struct Invocation {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
}

fn group_index(invocation: Invocation) -> u32 {
    return invocation.group.x + invocation.grid.x * (invocation.group.y + invocation.grid.y * invocation.group.z);
}

// Stands for minus infinity, which WGSL does not promise to have.
const LOWEST = -3e38f;

// By its bits, since a compiler may assume that no float is NaN.
fn is_finite(value: f32) -> bool {
    return (bitcast<u32>(value) & 0x7f800000u) != 0x7f800000u;
}

// Compilers may reorder `dot`, differently in each kernel. A chain of fma keeps one order.
fn add_dot(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
