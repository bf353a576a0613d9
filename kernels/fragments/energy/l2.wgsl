// Each cell has the energy scale * (x - t)^2 / 2 and descends that. Their mean is what is reported.
struct Problem {
    scale: f32,
    mean_factor: f32,
    goal_cells: u32,  // a shorter goal repeats
}

{{ binding() }} var<storage, read> problem: Problem;
{{ binding() }} var<storage, read> goal: array<CachedQuad>;

fn goal_of(cell: u32) -> f32 {
    let place = cell % problem.goal_cells;
    return pinned(from_cached(goal[place / 4u])[place % 4u]);
}

fn terms_of(cell: u32) -> vec4<f32> {
    let gap = pinned(value_of(cell) - goal_of(cell));
    return vec4(pinned(gap * gap), 0.0, 0.0, 0.0);
}

fn components_of(sums: vec4<f32>) -> vec4<f32> {
    return times(sums, vec4(problem.mean_factor));
}

fn gradient_of(cell: u32, sums: vec4<f32>) -> f32 {
    return problem.scale * pinned(value_of(cell) - goal_of(cell));
}
