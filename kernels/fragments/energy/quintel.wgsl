// A board's energy. The lanes of terms, sums, weights and components are symmetry, count, center and binarize.
struct Problem {
    weights: vec4<f32>,
    size: u32,
    flags: u32,
    count_share: f32,
    count_remainder: f32,
    center_target: f32,
}

// The Flag of tasks/energy/relaxation.py.
const MIRROR_X = 1u;
const MIRROR_Y = 2u;
const DIAGONAL = 4u;
const COUNT = 8u;
const CENTER = 16u;
const BINARIZE = 32u;

{{ binding() }} var<storage, read> problem: Problem;

fn is_on(flag: u32) -> bool {
    return (problem.flags & flag) != 0u;
}

// From the cell's image under each symmetry; 0 for one that is off.
fn mirror_gaps(cell: u32) -> vec4<f32> {
    let size = problem.size;
    let row = cell / size;
    let column = cell % size;
    let images = vec3(
        value_of(row * size + size - 1u - column),
        value_of((size - 1u - row) * size + column),
        value_of(column * size + row),
    );
    let gaps = select(vec3(0.0), value_of(cell) - images, vec3(is_on(MIRROR_X), is_on(MIRROR_Y), is_on(DIAGONAL)));
    return all_pinned(vec4(gaps, 0.0));
}

fn center_gap(cell: u32) -> f32 {
    let is_center = cell == (problem.size / 2u) * (problem.size + 1u);
    return select(0.0, pinned(value_of(cell) - problem.center_target), is_center && is_on(CENTER));
}

fn count_excess(sums: vec4<f32>) -> f32 {
    return select(0.0, pinned(sums.y - problem.count_remainder), is_on(COUNT));
}

fn terms_of(cell: u32) -> vec4<f32> {
    let value = value_of(cell);
    let gaps = mirror_gaps(cell);
    let off_center = center_gap(cell);
    return all_pinned(vec4(
        total(times(gaps, gaps)),
        value - problem.count_share,
        off_center * off_center,
        select(0.0, value * pinned(1.0 - value), is_on(BINARIZE)),
    ));
}

fn components_of(sums: vec4<f32>) -> vec4<f32> {
    let excess = count_excess(sums);
    // Both cells of a pair are in the sum, and the pair counts once.
    return times(problem.weights, all_pinned(vec4(0.5 * sums.x, excess * excess, sums.zw)));
}

fn gradient_of(cell: u32, sums: vec4<f32>) -> f32 {
    let slopes = vec4(
        2.0 * total(mirror_gaps(cell)),
        2.0 * count_excess(sums),
        2.0 * center_gap(cell),
        select(0.0, 1.0 - 2.0 * value_of(cell), is_on(BINARIZE)),
    );
    return total(times(problem.weights, all_pinned(slopes)));
}
