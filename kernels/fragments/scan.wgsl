// A thread walks through one sequence's tokens for one of CHANNELS, with its state in registers. So it reads the
// stored state before it writes it, and the results do not depend on how a prompt is chunked.
{% include "fragments/common.wgsl" %}

struct Walk {
    channel: u32,
    span: Span,
    // Otherwise the sequence begins here, and the stored state is that of another.
    has_state: bool,
}

// A spare thread gets a channel past the last.
fn find_walk(workgroup: Workgroup, thread: u32) -> Walk {
    let groups = (CHANNELS + {{ threads - 1 }}u) / {{ threads }}u;
    let index = group_index(workgroup) / groups;
    if index >= batch.span_count {
        return Walk(CHANNELS, Span(), false);
    }
    let channel = group_index(workgroup) % groups * {{ threads }}u + thread;
    return Walk(channel, batch.spans[index], batch.tokens[batch.spans[index].first_token].position > 0u);
}

// Sums over a column of a state run as four chains, one for each place in a quad.
fn total(parts: vec4<f32>) -> f32 {
    return plus(plus(plus(parts.x, parts.y), parts.z), parts.w);
}
