// A bfloat16 is the top half of an f32.
fn {{ widening }}(stored: vec4<u32>) -> Chunk {
    let even = bitcast<vec4<f32>>(stored << vec4(16u));
    let odd = bitcast<vec4<f32>>(stored & vec4(0xffff0000u));
    return Chunk(vec4(even.x, odd.x, even.y, odd.y), vec4(even.z, odd.z, even.w, odd.w));
}
