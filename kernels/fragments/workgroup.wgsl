// Every kernel numbers its workgroups along one axis. The host folds that axis when it is too long for the
// device, which leaves spare workgroups at the end, so every kernel checks its bounds.
//
// A thread's own index must stay out of this struct. WGSL would count all of it as differing between threads,
// and forbid every barrier after such a check.
struct Workgroup {
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
}

fn group_index(workgroup: Workgroup) -> u32 {
    return workgroup.id.x + workgroup.grid.x * (workgroup.id.y + workgroup.grid.y * workgroup.id.z);
}

// On CUDA, a kernel that calls this starts while the one before it is still running. Until the call, it may read only
// the batch and the weights. Any other kernel waits before it begins.
fn await_inputs() {}
