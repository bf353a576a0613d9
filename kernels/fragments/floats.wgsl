// Stands for minus infinity, which WGSL does not promise to have.
const LOWEST = -3e38f;

// By its bits, since a compiler may assume that no float is NaN.
fn is_finite(value: f32) -> bool {
    return (bitcast<u32>(value) & 0x7f800000u) != 0x7f800000u;
}
